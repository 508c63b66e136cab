"""Describes the native API's inference routes, for any version or for one version's signature."""

from collections.abc import Sequence

from batchline.codecs.generation import EVENT_STREAM
from batchline.codecs.tensors import formats
from batchline.codecs.tensors.json_items import main_input
from batchline.core.config.version_config import DAY_MS, DEFAULT_TIMEOUT_MS, Example
from batchline.core.data.generation import generates
from batchline.core.data.transcription import transcribes
from batchline.core.releases.policies import ROUTING_HEADER
from batchline.core.versions import Version
from inference.http.routes import LIMITS
from inference.openapi import tensors
from inference.openapi.document import (
    BINARY,
    JSON,
    TEXT,
    Operation,
    Schema,
    document,
    named,
    nullable,
    record,
)

_TAG = "Inference"
_OBJECT: Schema = {"type": "object"}
_COUNT: Schema = {"type": "integer", "minimum": 0}
_TENSORS = dict.fromkeys((formats.NPZ, formats.SAFETENSORS, formats.NDLIST), BINARY)
_FILES = {"type": "array", "items": BINARY, "minItems": 1, "description": "Each is an item"}
# Swagger UI fills a form's field with its example, or else with "string" or 0.
_FORM = {
    "parameters": TEXT | {"description": "JSON", "examples": ["{}"]},
    "outputs": TEXT | {"examples": [""]},
    "timeout_ms": _COUNT | {"examples": [DEFAULT_TIMEOUT_MS]},
}
_CALLBACK = TEXT | {"description": "A URL to tell when the request has ended"}
# Without an example, Swagger UI makes one of every field's least value, such as a timeout of 1 ms.
_NO_INPUTS = Example({})
_ROUTING = {ROUTING_HEADER.title(): "Requests with one value stay on one side of a canary"}


def version_document(version: Version, ref: str, samples: Sequence[Example]) -> Schema:
    """Return one version's schema, with `samples` as examples. `ref` names it in the paths."""
    info = {
        "title": str(version),
        "version": str(version.number),
        "description": "Each item is checked and answered by itself. The status is 200 when any "
        "item succeeded, so read each result's `status`.",
    }
    numbered = list(enumerate(samples or [_NO_INPUTS], 1))
    bodies = {f"example-{n}": _example_body(example) for n, example in numbered}
    replies = {f"reply-{n}": _example_reply(version, e) for n, e in numbered if e.outputs}
    examples = {name: {"value": value} for name, value in (bodies | replies).items()}
    listed = operations(version, ref, (list(bodies), list(replies)))
    return document(info, listed, schemas=schemas(version), examples=examples)


def examples_of_any_version() -> Schema:
    """Return the examples that the routes of any version refer to, by name."""
    summary = "Fill in the inputs, or see the docs of one version, which have its own"
    return {"example": {"summary": summary, "value": _example_body(_NO_INPUTS)}}


def operations(
    version: Version | None, ref: str, examples: tuple[list[str], list[str]] | None = None
) -> list[Operation]:
    """Return the inference routes of `version`, or with None those of any version.

    `examples` holds the names of the example bodies, and of the example replies.
    """
    sent, answered = examples or (list(examples_of_any_version()), [])
    request, reply = {JSON: named("Request")}, {JSON: named("Reply")}
    body = request | _other_bodies(version, _FORM)
    to_store = {JSON: named("RequestToStore")}
    to_store |= _other_bodies(version, _FORM | {"callback_url": _CALLBACK | {"examples": [""]}})
    errors = {JSON: {"anyOf": [named("Refusal"), named("Reply")]}}
    model, stored = f"/api/v1/models/{ref}", "/api/v1/requests/{id}"
    accepted = {JSON: record({"id": TEXT, "status": {"const": "pending"}})}
    predict = Operation(
        "POST",
        f"{model}/predict",
        "Run items and wait for their results",
        {200: reply | _TENSORS},
        body,
        headers=_ROUTING,
        error=errors,
        examples=(sent, answered),
        tag=_TAG,
    )

    def post(name: str, text: str, replies: dict[int, Schema], **headers: str) -> Operation:
        taken = {"stream": request, "requests": to_store}.get(name, body)
        path = f"{model}/{name}"
        return Operation("POST", path, text, replies, taken, {}, headers, errors, (sent, ()), _TAG)

    once = _ROUTING | {"Idempotency-Key": "The same key and body give the same request"}
    resume = _ROUTING | {"Last-Event-ID": "Go on after this event of an earlier stream"}
    wait = {"wait": {"type": "number", "minimum": 0, "description": "Seconds, 300 at most"}}
    listed = [
        predict,
        post("validate", "Check items, and queue nothing", {200: reply}),
        post("requests", "Store a request, and answer at once", {202: accepted}, **once),
        Operation("GET", stored, "Read a stored request", {200: reply}, query=wait, tag=_TAG),
        Operation("DELETE", stored, "Cancel a stored request's open items", {200: reply}, tag=_TAG),
    ]
    if version is None or generates(version.signature) or transcribes(version.signature):
        events: dict[int, Schema] = {200: {EVENT_STREAM: {}}}
        listed.append(post("stream", "Stream text as it is generated", events, **resume))
    return listed


def schemas(version: Version | None) -> Schema:
    """Return the components that `operations` refer to, by name."""
    inputs = outputs = parameters = _OBJECT
    names = TEXT
    trace: Schema = {"type": "boolean", "description": "For a pipeline's `predict`"}
    if version:
        signature = version.signature
        inputs = tensors.inputs_schema(signature.inputs)
        outputs = tensors.outputs_schema(signature.all_outputs)
        parameters = tensors.parameters_schema(signature)
        names = TEXT | {"enum": [spec.name for spec in signature.all_outputs]}
        trace = trace if version.inspection.graph else {"const": False}
    id = TEXT | {"maxLength": 256, "description": "Unique in the request; by default, its index"}
    own = {"parameters": nullable(named("Parameters"))}
    items = {"type": "array", "items": named("Item"), "minItems": 1, "maxItems": LIMITS.max_items}
    options = own | {
        "outputs": nullable({"type": "array", "items": names}),
        "timeout_ms": nullable({"type": "integer", "minimum": 1, "maximum": DAY_MS}),
        "trace": trace,
    }
    result = record(
        {"id": TEXT, "status": TEXT | {"enum": ["ok", "error", "pending"]}},
        {"outputs": named("Outputs"), "error": named("ErrorDetail"), "trace": {}},
    )
    reply = {
        "id": TEXT,
        "model": TEXT,
        "version": _COUNT,
        "status": TEXT | {"enum": ["pending", "done"]},
        "errors": _COUNT,
        "results": {"type": "array", "items": named("Result")},
    }
    return {
        "Inputs": inputs,
        "Outputs": outputs,
        "Parameters": parameters,
        "Item": record({"inputs": named("Inputs")}, {"id": nullable(id)} | own),
        "Request": record({"items": items}, options),
        "RequestToStore": record({"items": items}, options | {"callback_url": nullable(_CALLBACK)}),
        "Result": result,
        "Reply": record(reply, {"steps": _OBJECT | {"additionalProperties": TEXT}}),
    }


def _other_bodies(version: Version | None, form_options: Schema) -> Schema:
    """Return the content types besides JSON that the schema offers for a request."""
    form = {"multipart/form-data": record({"file": _FILES}, form_options)}
    if version is None:
        return form | _TENSORS
    spec = main_input(version.signature)
    return form if spec and spec.datatype == "BYTES" and not spec.shape else {}


def _example_body(example: Example) -> Schema:
    parameters = {"parameters": example.parameters} if example.parameters else {}
    return {"items": [{"inputs": example.inputs}], **parameters}


def _example_reply(version: Version, example: Example) -> Schema:
    outputs = {name: value for name, value in example.outputs.items() if value is not None}
    return {
        "id": "0" * 32,
        "model": version.model,
        "version": version.number,
        "status": "done",
        "errors": 0,
        "results": [{"id": "0", "status": "ok", "outputs": outputs}],
    }
