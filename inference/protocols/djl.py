"""Serves DJL Serving's routes."""

import asyncio

from batchline.codecs.djl import tensor_json
from batchline.codecs.native.errors import error_headers
from batchline.codecs.oip.common import refuse_misplaced_parameters
from batchline.codecs.tensors import binding, formats
from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.generation import generates
from batchline.core.data.items import Items
from batchline.core.data.tensors import TEXTS, object_array
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.versions import Version
from inference.api.operations import readiness
from inference.http.routes import JSON, LIMITS, Reply, Request, Route, bearer, json_reply
from inference.protocols import djl_text, forms
from inference.protocols.exchange import (
    answer_headers,
    answer_to,
    make_ref,
    plain_body,
    status_of,
    text_of,
)
from inference.protocols.listing import ready_models
from inference.serving.submit import CheckedRequest

_EXCEPTIONS = {
    400: "BadRequestException",
    404: "ModelNotFoundException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}


async def _predict(request: Request) -> Reply:
    body, content_type = await plain_body(request), request.header(b"content-type")
    fields: dict[str, str] = {}
    if forms.is_form(body, content_type):
        body, content_type, fields = await asyncio.to_thread(forms.read, body, content_type)
    is_tensors = formats.request_format(body, content_type) is not None
    form = _reply_format(request.header(b"accept"), content_type, is_tensors)
    unread = {*request.query, *fields}.difference(forms.MODEL_FIELDS)
    stacked = False

    def prepare(version: Version) -> CheckedRequest:
        nonlocal stacked
        refuse_misplaced_parameters(version.signature, unread)
        if is_tensors:
            tensors = formats.read(body, content_type, LIMITS)
            items, stacked = binding.bind_by_rank(version, tensors, LIMITS)
        elif generates(version.signature):
            raise djl_text.Generates
        else:
            items, stacked = _read_other(body, formats.media_type(content_type), version)
        binding.raise_first_error(items)
        if form != JSON:
            formats.check_reply_format(form, version.signature)
        return CheckedRequest(items)

    ref = await _ref(request, fields)
    try:
        answer = await answer_to(request, ref, prepare, len(body))
    except djl_text.Generates:
        return await djl_text.generate(request, ref, body)
    outputs = binding.gather(answer.results, stacked)
    if form == JSON:
        content = tensor_json.write_response(outputs, answer.version)
    else:
        content = formats.write(outputs, form, body)
    return Reply(content, 200, form, answer_headers(answer))


def _reply_format(accept: str, content_type: str, is_tensors: bool) -> str:
    as_json = not is_tensors or formats.media_type(accept) == JSON
    default = JSON if as_json else formats.NDLIST
    return formats.reply_format(accept, content_type) or default


def _read_other(body: bytes, media_type: str, version: Version) -> tuple[Items, bool]:
    """Read a body of JSON or, for a version that takes one file or one text, that file or text.

    Returns the items, and whether their tensors had an axis that counts items.
    """
    spec = main_input(version.signature)
    takes_one = spec is not None and spec.datatype in TEXTS and not spec.shape
    labelled = media_type.startswith(("text/", "image/", "audio/", "application/octet-stream"))
    if media_type == JSON or (tensor_json.looks_like_json(body) and not (takes_one and labelled)):
        return tensor_json.read_request(body, version, LIMITS)
    if spec is None or not takes_one:
        raise BadRequest("the body is not NDList, npy, npz, safetensors or JSON")
    return binding.bind_by_rank(version, [(spec.name, object_array([body], ()))], LIMITS)


async def _ref(request: Request, fields: dict[str, str]) -> str:
    """Return the model's reference from the path, query, headers or form.

    If the request names no model and the key may use only one, that one is meant.
    """
    if request.params.get("version"):
        return make_ref(request.params["name"], request.params["version"])
    attributes = request.header(b"x-amzn-sagemaker-custom-attributes").split(";")
    headers = {
        name.strip(): value.strip() for name, _, value in (a.partition("=") for a in attributes)
    }
    query = request.query

    def option(name: str) -> str | None:
        header = request.header(name.encode()) or headers.get(name)
        return query.get(name) or header or fields.get(name)

    name = request.params.get("name") or option("model_name")
    if not name:
        models = await ready_models(request.token)
        if len(models) != 1:
            raise BadRequest(f"this key may use {len(models)} models; name one", "model_name")
        name = models[0]
    return make_ref(name, option("model_version"))


async def _ping(request: Request) -> Reply:
    """Report readiness. Only a caller with a key is told the models' names."""
    ready = all((await readiness()).values())
    keyed = ready and request.header(b"authorization")
    models = await ready_models(await bearer(request)) if keyed else []
    return json_reply({name: {"status": "Healthy"} for name in models}, 200 if ready else 503)


def _error(error: BatchlineError) -> Reply:
    status = status_of(error)
    kind = _EXCEPTIONS.get(status) or f"{type(error).__name__}Exception"
    body = {"code": status, "type": kind, "message": text_of(error)}
    return json_reply(body, status, error_headers(error))


ROUTES = [
    Route("POST", "/predictions/(?P<name>[^/]+)(?:/(?P<version>[^/]+))?", _predict, _error),
    Route("POST", "/models/(?P<name>[^/]+)/invoke", _predict, _error),
    Route("POST", "/invocations", _predict, _error),
    Route("GET", "/ping", _ping, _error, credential=None),
]
