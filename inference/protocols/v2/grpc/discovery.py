"""Serves gRPC's standard health and reflection services."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from batchline.codecs import protobuf
from batchline.codecs.oip.schema import SCHEMA, SERVICE
from batchline.core.errors import BadRequest, NotFound
from inference.api.operations import readiness
from inference.protocols.v2.grpc.arrivals import arrivals
from inference.protocols.v2.grpc.calls import Context, fail, key_of, unary

HEALTH = "grpc.health.v1.Health"
# The two versions have the same messages.
REFLECTION = "grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"

_KNOWN = "", SERVICE
_WATCH_SECONDS = 2
# An answer repeats its question, and waits until it is read.
_MAX_QUESTION_BYTES = 2**14
_Health = health_pb2.HealthCheckResponse


def health_methods(stopping: asyncio.Event) -> dict[str, Any]:
    """Return the health service's methods, which need no key."""

    async def status() -> Any:
        ready = all((await readiness()).values())
        return _Health.SERVING if ready else _Health.NOT_SERVING

    async def check(token: str, data: bytes, context: Context) -> Any:
        if protobuf.parse(health_pb2.HealthCheckRequest, data).service not in _KNOWN:
            raise NotFound(f"the only service is {SERVICE}")
        return _Health(status=await status())

    async def watch(_: object, context: Context) -> AsyncIterator[bytes]:
        known, last = await _asks_for_known(context), None
        while not stopping.is_set():
            now = await status() if known else _Health.SERVICE_UNKNOWN
            if now != last:
                yield _Health(status=now).SerializeToString()
            last = now
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), _WATCH_SECONDS)
        yield _Health(status=_Health.NOT_SERVING).SerializeToString()

    return {
        "Check": unary(check, public=True),
        "Watch": grpc.stream_stream_rpc_method_handler(watch),
    }


async def _asks_for_known(context: Context) -> bool:
    data = await arrivals().read(context)
    try:
        return protobuf.parse(health_pb2.HealthCheckRequest, data or b"").service in _KNOWN
    except BadRequest as error:
        await fail(context, error)


def reflection_methods() -> dict[str, Any]:
    """Return the reflection service's methods. Without a key, they describe only health."""
    pool: Any = descriptor_pool.DescriptorPool()
    for file in (SCHEMA.pool.FindServiceByName(SERVICE).file, health_pb2.DESCRIPTOR):
        pool.AddSerializedFile(file.serialized_pb)
    servicer: Any = reflection.ReflectionServicer([HEALTH, SERVICE], pool)

    async def describe(_: object, context: Context) -> AsyncIterator[bytes]:
        while (data := await arrivals().read(context, may_rest=True)) is not None:
            try:
                if len(data) > _MAX_QUESTION_BYTES:
                    raise BadRequest(f"the request is longer than {_MAX_QUESTION_BYTES} bytes")
                request = protobuf.parse(reflection_pb2.ServerReflectionRequest, data)
                if not request.file_containing_symbol.startswith(HEALTH):
                    await key_of(context)
            except Exception as error:
                await fail(context, error)
            for response in servicer.ServerReflectionInfo([request], context):
                yield response.SerializeToString()

    return {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(describe)}
