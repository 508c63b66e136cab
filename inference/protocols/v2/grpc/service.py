"""Implements the unary methods of GRPCInferenceService."""

from typing import Any

from batchline.codecs import protobuf
from batchline.codecs.oip import grpc
from batchline.codecs.oip.schema import SCHEMA
from batchline.core.config.version_config import DAY_MS
from batchline.core.errors import BadRequest, Conflict, NotFound, Unavailable
from inference.api.operations import readiness
from inference.http.routes import LIMITS
from inference.observability import tracing
from inference.protocols.exchange import make_ref
from inference.protocols.listing import answering_version
from inference.protocols.v2 import metadata as oip_metadata
from inference.protocols.v2.grpc.calls import Context, routing_key_of, unary
from inference.protocols.v2.infer import infer
from inference.serving.auth import current_caller


async def answer(
    token: str, call: grpc.UnreadInferRequest, context: Context, deadline_ms: int | None = None
) -> Any:
    """Run one infer request, and return its ModelInferResponse."""
    ref = make_ref(call.model, call.version)
    request, version, outputs = await infer(
        token,
        ref,
        lambda _: call.read(LIMITS),
        call.size,
        lambda: routing_key_of(context),
        deadline_ms=deadline_ms,
    )
    return call.response(request, version.model, version.number, outputs)


@tracing.grpc
async def _infer(token: str, data: bytes, context: Context) -> Any:
    seconds = context.time_remaining()
    deadline_ms = None if seconds is None else min(int(seconds * 1000) + 1, DAY_MS)
    call = grpc.UnreadInferRequest(data)
    metadata: Any = context.invocation_metadata()
    for name, value in metadata:
        if name == "seldon-model":
            call.model, call.version = value, ""
    return await answer(token, call, context, deadline_ms)


async def _live(token: str, data: bytes, context: Context) -> Any:
    return SCHEMA.ServerLiveResponse(live=True)


async def _ready(token: str, data: bytes, context: Context) -> Any:
    return SCHEMA.ServerReadyResponse(ready=all((await readiness()).values()))


async def _server(token: str, data: bytes, context: Context) -> Any:
    await current_caller(token)
    return SCHEMA.ServerMetadataResponse(**oip_metadata.server())


async def _model_ready(token: str, data: bytes, context: Context) -> Any:
    try:
        await answering_version(token, _ref(SCHEMA.ModelReadyRequest, data))
    except (NotFound, Conflict, Unavailable):
        return SCHEMA.ModelReadyResponse(ready=False)
    return SCHEMA.ModelReadyResponse(ready=True)


async def _model(token: str, data: bytes, context: Context) -> Any:
    ref = _ref(SCHEMA.ModelMetadataRequest, data)
    return SCHEMA.ModelMetadataResponse(**await oip_metadata.model(token, ref))


async def _config(token: str, data: bytes, context: Context) -> Any:
    ref = _ref(SCHEMA.ModelConfigRequest, data)
    return SCHEMA.ModelConfigResponse(config=await oip_metadata.config(token, ref))


async def _statistics(token: str, data: bytes, context: Context) -> Any:
    ref = _ref(SCHEMA.ModelStatisticsRequest, data)
    return SCHEMA.ModelStatisticsResponse(**await oip_metadata.statistics(token, ref))


async def _index(token: str, data: bytes, context: Context) -> Any:
    request = protobuf.parse(SCHEMA.RepositoryIndexRequest, data)
    if request.repository_name:
        raise BadRequest("there is one repository, which has no name", "repository_name")
    return SCHEMA.RepositoryIndexResponse(models=await oip_metadata.index(token, request.ready))


def _ref(kind: Any, data: bytes) -> str:
    request = protobuf.parse(kind, data)
    return make_ref(request.name, request.version)


METHODS = {
    "ServerLive": unary(_live, public=True),
    "ServerReady": unary(_ready, public=True),
    "ServerMetadata": unary(_server),
    "ModelReady": unary(_model_ready),
    "ModelMetadata": unary(_model),
    "ModelInfer": unary(_infer),
    "ModelConfig": unary(_config),
    "ModelStatistics": unary(_statistics),
    "RepositoryIndex": unary(_index),
}
