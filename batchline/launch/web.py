"""Runs one web process: uvicorn, with gRPC on the same event loop."""

import signal
import socket
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext

import uvicorn

from batchline.launch.services import REQUEST_GRACE_SECONDS

# A load balancer must be the one to close an idle connection, or it sends a request down one
# that is closing. Google's waits longest, 600 s.
_KEEP_ALIVE_SECONDS = 620
# libuv accepts one connection for each listening descriptor in each iteration of the loop. When
# iterations are slow, new callers would wait seconds in the backlog, unseen by any deadline.
_ACCEPTS_PER_ITERATION = 32


class _WebServer(uvicorn.Server):
    """A uvicorn server that also runs the gRPC server, inside the application's lifespan."""

    def __init__(self, config: uvicorn.Config, grpc: AbstractAsyncContextManager[object]) -> None:
        super().__init__(config)
        self._grpc = grpc
        self._entered = AsyncExitStack()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        await self._entered.enter_async_context(self._grpc)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        from inference.serving.context import serving_context

        serving_context().requests.stop_waiting()
        await self._entered.aclose()
        await super().shutdown(sockets)


def run_web(listener: socket.socket, grpc_port: int | None) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight."""
    grpc: AbstractAsyncContextManager[object] = nullcontext()
    if grpc_port:
        from inference.protocols.v2.grpc.server import running

        grpc = running(listener.getsockname()[0], grpc_port)
    config = uvicorn.Config(
        "batchline.asgi:application",
        loop="uvloop",
        http="inference.http.fastpath.parser:FastPathProtocol",
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        # A layer on every request. Django reads X-Forwarded-Proto itself, under BATCHLINE_HTTPS.
        proxy_headers=False,
        server_header=False,
        # A pipelined request would inherit the last one's, and Django then leaves a thread behind.
        reset_contextvars=True,
        backlog=4096,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=REQUEST_GRACE_SECONDS,
    )
    server = _WebServer(config, grpc)
    # uvicorn raises the signal again once it has stopped, which would make a clean stop a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    server.run([listener, *(listener.dup() for _ in range(_ACCEPTS_PER_ITERATION - 1))])
