"""Runs one web process: uvicorn, with gRPC on the same event loop."""

import asyncio
import signal
import socket
import time
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import uvicorn
from django.conf import settings

# A load balancer must be the one to close an idle connection, or it sends a request down one
# that is closing. Google's waits longest, 600 s.
_KEEP_ALIVE_SECONDS = 620
# libuv accepts one connection for each listening descriptor in each iteration of the loop. When
# iterations are slow, new callers would wait seconds in the backlog, unseen by any deadline.
_ACCEPTS_PER_ITERATION = 32
# A stopping process closes its idle connections once none of them has been used for this long.
_QUIET_SECONDS = 1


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
        from inference.serving.context import serving_context

        until = time.monotonic() + settings.BATCHLINE_SHUTDOWN_SECONDS
        assert sockets
        await self._close_port(sockets)
        serving_context().requests.stop_waiting()
        await asyncio.gather(self._entered.aclose(), self._retire_connections(until))
        self.config.timeout_graceful_shutdown = max(round(until - time.monotonic()), 1)
        await super().shutdown(sockets)

    async def _close_port(self, sockets: list[socket.socket]) -> None:
        """Refuse new connections, but take those in the backlog, which the kernel would reset."""
        waiting = []
        with sockets[0].dup() as last:
            for server in self.servers:
                server.close()
            for listener in sockets:
                listener.close()
            last.setblocking(False)
            with suppress(OSError):
                while True:
                    waiting.append(last.accept()[0])
        kind: Any = self.config.http_protocol_class
        protocol = partial(kind, self.config, self.server_state, self.lifespan.state)
        for accepted in waiting:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, accepted)

    async def _retire_connections(self, until: float) -> None:
        """End each connection with its next reply, or once the callers have stopped sending.

        A proxy may be writing a request to a connection that looks idle. If that were closed, the
        proxy could not tell whether the request had run, and would fail it.
        """
        connections: set[Any] = self.server_state.connections
        before: dict[Any, int] = {}
        changed_at = time.monotonic()
        while not self.force_exit and time.monotonic() < until:
            await asyncio.sleep(0.02)
            if not connections:
                return
            for connection in connections:
                connection.retire(within=0)
            idle = {each: each.moved for each in connections if each.awaited() != "server"}
            if idle != before:
                before, changed_at = idle, time.monotonic()
            elif time.monotonic() - changed_at > _QUIET_SECONDS:
                for connection in idle:
                    connection.shutdown()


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
    )
    server = _WebServer(config, grpc)
    # uvicorn raises the signal again once it has stopped, which would make a clean stop a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    server.run([listener, *(listener.dup() for _ in range(_ACCEPTS_PER_ITERATION - 1))])
