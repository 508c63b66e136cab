"""Serves KServe's v1 protocol and TensorFlow Serving's REST API.

Where both have a route, one reply holds the keys of both.
"""

from typing import Any

from batchline.codecs import kserve_v1
from batchline.codecs.tensors.binding import raise_first_error
from batchline.core.data.signature import TensorSpec
from batchline.core.versions import Version
from batchline.path_prefix import prefixed
from inference.http.routes import LIMITS, Reply, Request, Route, json_reply
from inference.protocols.exchange import (
    answer_headers,
    answer_to,
    plain_body,
    ref_of,
    string_error,
    unsupported,
)
from inference.protocols.listing import answering_version, other_names_of, ready_models
from inference.protocols.openai import model_objects
from inference.protocols.v2.metadata import wire_shape
from inference.serving.auth import AnyName, current_version
from inference.serving.submit import CheckedRequest

_MODEL = "/v1/models/(?P<name>[^/:]+)(?:/(?:versions|labels)/(?P<version>[^/:]+))?"
# An other name may hold slashes and colons.
_OTHER_NAME = "/v1/models/(?P<name>(?!.*:(?:predict|classify|regress|explain)/?$).+?)"
_DTYPES = {
    "FP16": "HALF", "BF16": "BFLOAT16", "FP32": "FLOAT", "FP64": "DOUBLE", "BYTES": "STRING",
    "DATETIME": "STRING",
}  # fmt: skip


async def _predict(request: Request) -> Reply:
    body = await plain_body(request)
    rows = True

    def prepare(version: Version) -> CheckedRequest:
        nonlocal rows
        items, rows = kserve_v1.read_request(body, version, LIMITS)
        raise_first_error(items)
        return CheckedRequest(items)

    answer = await answer_to(request, ref_of(request), prepare, len(body))
    content = kserve_v1.write_response(answer.results, answer.version, rows)
    return Reply(content, headers=answer_headers(answer))


async def _root(request: Request) -> Reply:
    """Answer KServe's liveness check, or redirect a browser to the admin."""
    if "text/html" in request.header(b"accept"):
        headers = {"Location": prefixed("/admin/")}
        return Reply(status=302, content_type="text/html", headers=headers)
    return json_reply({"status": "alive"})


async def _models(request: Request) -> Reply:
    names = await ready_models(request.token)
    objects = dict(zip(names, await model_objects(names), strict=True))
    for other, own in (await other_names_of(names)).items():
        objects[other] = objects[own] | {"id": other, "root": own}
    return json_reply({"models": names, "object": "list", "data": list(objects.values())})


async def _status(request: Request) -> Reply:
    ref = ref_of(request) if "version" in request.params else request.params["name"]
    version = await answering_version(request.token, AnyName(ref))
    status = {
        "version": str(version.number),
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    name = ref.partition("@")[0]
    ours = {"name": version.model, "ready": True, "model_version_status": [status]}
    return json_reply(ours | (await model_objects([version.model]))[0] | {"id": name})


async def _metadata(request: Request) -> Reply:
    version = await current_version(request.token, ref_of(request))

    def tensor(spec: TensorSpec) -> dict[str, Any]:
        axes = [{"size": str(length), "name": ""} for length in wire_shape(version, spec)]
        return {
            "dtype": f"DT_{_DTYPES.get(spec.datatype, spec.datatype)}",
            "tensor_shape": {"dim": axes, "unknown_rank": False},
            "name": spec.model_name,
        }

    signature = {
        "inputs": {spec.name: tensor(spec) for spec in version.signature.inputs},
        "outputs": {spec.name: tensor(spec) for spec in version.signature.outputs},
        "method_name": "tensorflow/serving/predict",
    }
    model_spec = {"name": version.model, "signature_name": "", "version": str(version.number)}
    signatures = {"signature_def": {kserve_v1.DEFAULT_SIGNATURE: signature}}
    return json_reply({"model_spec": model_spec, "metadata": {"signature_def": signatures}})


_only_predict = unsupported("only :predict is supported")

ROUTES = [
    Route("POST", f"{_MODEL}:predict", _predict, string_error),
    Route("POST", f"{_MODEL}:(?:classify|regress|explain)", _only_predict, string_error),
    Route("GET", "/", _root, string_error, credential=None),
    Route("GET", "/v1/models", _models, string_error),
    Route("GET", _MODEL, _status, string_error),
    Route("GET", f"{_MODEL}/metadata", _metadata, string_error),
    Route("GET", _OTHER_NAME, _status, string_error),
]
