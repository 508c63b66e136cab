"""Runs the gRPC server on the web server's event loop, so that both share their batches."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from django.conf import settings

from batchline.codecs.oip.schema import SERVICE
from batchline.core.errors import BatchlineError
from inference.http.routes import LIMITS
from inference.protocols.v2.grpc import discovery
from inference.protocols.v2.grpc.arrivals import arrivals
from inference.protocols.v2.grpc.service import METHODS
from inference.protocols.v2.grpc.streams import stream_infer


def services(stopping: asyncio.Event) -> dict[str, dict[str, Any]]:
    """Return every service's methods, by service name and method name."""
    streaming = grpc.stream_stream_rpc_method_handler(partial(stream_infer, stopping))
    return {
        SERVICE: METHODS | {"ModelStreamInfer": streaming},
        discovery.HEALTH: discovery.health_methods(stopping),
        **dict.fromkeys(discovery.REFLECTION, discovery.reflection_methods()),
    }


@asynccontextmanager
async def running(host: str, port: int) -> AsyncIterator[None]:
    """Serve without TLS until the block ends; calls in flight then get time to finish."""
    stopping = asyncio.Event()
    served = services(stopping).items()
    silence_ms = min(settings.BATCHLINE_SILENCE_SECONDS * 1000, 2**31 - 1)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(*service) for service in served],
        options=[
            ("grpc.max_receive_message_length", min(LIMITS.max_body_bytes, 2**31 - 1)),
            # By default a second server would share the port and take half of the calls.
            ("grpc.so_reuseport", 0),
            ("grpc.server_handshake_timeout_ms", silence_ms),
            # A caller that has vanished in the middle of a call answers no ping.
            ("grpc.keepalive_time_ms", silence_ms),
            ("grpc.keepalive_timeout_ms", silence_ms),
        ],
    )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise BatchlineError(f"cannot listen on {address}", "--grpc-port") from None
    await server.start()
    # It measures the process now, before any message.
    arrivals()
    try:
        yield
    finally:
        stopping.set()
        await server.stop(settings.BATCHLINE_SHUTDOWN_SECONDS)
