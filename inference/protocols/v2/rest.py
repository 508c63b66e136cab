"""Serves the Open Inference Protocol over HTTP, with Triton's extensions."""

import msgspec

from batchline.codecs import strict_json
from batchline.codecs.oip import common, rest
from batchline.core.versions import Version
from inference.api.operations import readiness
from inference.http.routes import LIMITS, Reply, Request, Route, json_reply
from inference.protocols.exchange import plain_body, ref_of, string_error, unsupported
from inference.protocols.listing import answering_version
from inference.protocols.v2 import bodies, metadata
from inference.protocols.v2.infer import infer
from inference.serving.auth import current_caller

_MODEL = "/v2/(?:models|pipelines)/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
INFER = f"{_MODEL}/infer"


class IndexRequest(msgspec.Struct):
    """A request to list the versions. With `ready`, only those that can answer are listed."""

    ready: bool = False


_INDEX_REQUEST = msgspec.json.Decoder(IndexRequest)


async def _infer(request: Request) -> Reply:
    json_length = bodies.json_length(request)
    body = await plain_body(request)

    def read(version: Version) -> common.InferRequest:
        if json_length == 0:
            stacked = not version.whole_tensors
            return rest.read_raw_request(body, version.signature.inputs, stacked, LIMITS)
        return rest.read_request(body, json_length, LIMITS)

    asked, version, outputs = await infer(
        request.token, ref_of(request), read, len(body), request.routing, request.disconnected
    )
    (written,) = rest.write_responses(asked, [asked.id], version.model, version.number, outputs)
    reply, coding = bodies.reply(*written), bodies.coding(request)
    return await bodies.compressed(reply, coding) if coding else reply


async def _live(request: Request) -> Reply:
    return json_reply({"live": True})


async def _ready(request: Request) -> Reply:
    ready = all((await readiness()).values())
    # The specification names this key `live`, and KServe's client reads `ready`.
    return json_reply({"ready": ready, "live": True}, 200 if ready else 503)


async def _server(request: Request) -> Reply:
    await current_caller(request.token)
    return json_reply(metadata.server())


async def _model_ready(request: Request) -> Reply:
    version = await answering_version(request.token, ref_of(request))
    return json_reply({"name": version.model, "ready": True})


async def _model(request: Request) -> Reply:
    return json_reply(await metadata.model(request.token, ref_of(request)))


async def _config(request: Request) -> Reply:
    return json_reply(await metadata.config(request.token, ref_of(request)))


async def _statistics(request: Request) -> Reply:
    ref = ref_of(request) if request.params else ""
    return json_reply(await metadata.statistics(request.token, ref))


async def _index(request: Request) -> Reply:
    asked = strict_json.decode(await plain_body(request) or b"{}", _INDEX_REQUEST)
    return json_reply(await metadata.index(request.token, asked.ready))


_no_loading = unsupported("workers load versions as they are needed; move an alias to release one")
_no_extension = unsupported("this extension is not supported; GET /v2 lists those that are")
_OTHER_EXTENSIONS = (
    "/v2/(?:(?:system|cuda)sharedmemory/.+|logging|(?:models/.+/)?trace/setting"
    "|models/.+/infer_stream)"
)

ROUTES = [
    Route("POST", INFER, _infer, string_error),
    Route("GET", "/v2/health/live", _live, string_error, credential=None),
    Route("GET", "/v2/health/ready", _ready, string_error, credential=None),
    Route("GET", "/v2", _server, string_error),
    Route("GET", "/v2/models/stats", _statistics, string_error),
    Route("GET", _MODEL, _model, string_error),
    Route("GET", f"{_MODEL}/ready", _model_ready, string_error),
    Route("GET", f"{_MODEL}/config", _config, string_error),
    Route("GET", f"{_MODEL}/stats", _statistics, string_error),
    Route("POST", "/v2/repository/index", _index, string_error),
    Route("POST", "/v2/repository/models/[^/]+/(?:load|unload)", _no_loading, string_error),
    *(Route(method, _OTHER_EXTENSIONS, _no_extension, string_error) for method in ("GET", "POST")),
]
