"""The native API's DRF views."""

import math
from collections.abc import Iterable, Mapping
from typing import IO, Any

from rest_framework.parsers import BaseParser, DataAndFiles
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.serializers import BaseSerializer

from batchline.codecs import binding, json_tensors, native, tensor_formats
from batchline.core.challengers import ROUTING_HEADER
from batchline.core.checks import check_output_names
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.items import Items
from batchline.core.versions import Version
from inference.access import current_caller
from inference.http.bodies import EXPECTED, OtherBody, read_body
from inference.http.bridges import LoopView, Payload
from inference.http.edge import JSON, LIMITS
from inference.hub import hub
from inference.protocols.exchange import answer_headers
from inference.submit import Answer, Call, Keep, submit, validate
from registry.api.negotiation import AlwaysJson

MAX_WAIT_SECONDS = 300
_TENSOR_REPLIES = (tensor_formats.NDLIST, tensor_formats.NPZ, tensor_formats.SAFETENSORS)


class ItemsParser(BaseParser):
    media_type = "*/*"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None
    ) -> Any:
        try:
            return DataAndFiles(read_body(parser_context["request"]._request), ())
        except BatchlineError as error:
            # The body may be asked for twice, and after an exception DRF would call it empty.
            return DataAndFiles(error.bare(), ())


class OnlyChoice(AlwaysJson):
    def select_parser(self, request: Request, parsers: Iterable[BaseParser]) -> BaseParser:
        return next(iter(parsers))


class ArrayRenderer(BaseRenderer):
    """JSON in which values may be arrays. Bytes are already a reply."""

    media_type = JSON
    format = "json"
    charset = None

    def render(
        self,
        data: Any,
        accepted_media_type: str | None = None,
        renderer_context: Mapping[str, Any] | None = None,
    ) -> bytes:
        return data if isinstance(data, bytes) else json_tensors.encode(data)


class CallSerializer(BaseSerializer[Call]):
    """Hands the items to the core check, in place of a field for each number."""

    def __init__(self, version: Version) -> None:
        # DRF's own set-up is for fields, and there are none.
        self.version = version

    def to_internal_value(self, data: Any) -> Call:
        signature = self.version.signature
        if isinstance(data, native.NativeRequest):
            items, ids = data.check(signature, LIMITS), data.ids
        elif isinstance(data, OtherBody):
            items = data.check(self.version)
            ids = [str(index) for index in range(items.count)]
        elif isinstance(data, BatchlineError):
            raise data.bare()
        else:
            raise BadRequest(f"the body is empty; {EXPECTED}")
        outputs = check_output_names(signature, data.outputs) if data.outputs else ()
        return Call(items, outputs, data.timeout_ms, ids, getattr(data, "trace", False))


class NativeView(LoopView):
    parser_classes = (ItemsParser,)
    renderer_classes = (ArrayRenderer,)
    content_negotiation_class = OnlyChoice

    def arguments(self, ref: str) -> dict[str, Any]:
        """What `submit` and `validate` take."""
        size = len(self.request._request.body)
        return {"token": self.request.auth, "ref": ref, "prepare": self.prepare, "size": size}

    def routing(self) -> str:
        return self.request.headers.get(ROUTING_HEADER, "")

    def prepare(self, version: Version) -> Call:
        return CallSerializer(version).to_internal_value(self.request.data)


class PredictView(NativeView):
    """Replies in JSON, unless Accept names a tensor format. Those cannot hold an item's error."""

    tensor_format: str | None = None

    async def on_post(self, request: Request, ref: str) -> Payload:
        accepted = request._request.META.get("HTTP_ACCEPT")
        if accepted and tensor_formats.media_type(accepted) in _TENSOR_REPLIES:
            self.tensor_format = tensor_formats.media_type(accepted)
        answer = await submit(**self.arguments(ref), gone=self.gone, routing=self.routing)
        if self.tensor_format is None:
            return _answered(answer)
        tensors = binding.gather(answer.results, getattr(request.data, "stacked", True))
        content = tensor_formats.write(tensors, self.tensor_format, request.body)
        return Payload(content, headers=answer_headers(answer), content_type=self.tensor_format)

    def prepare(self, version: Version) -> Call:
        call = super().prepare(version)
        if self.tensor_format:
            binding.raise_first_error(call.items)
            tensor_formats.check_reply_format(self.tensor_format, version.signature, call.outputs)
        return call


class ValidateView(NativeView):
    async def on_post(self, request: Request, ref: str) -> Payload:
        return _answered(await validate(**self.arguments(ref)), with_outputs=False)


class SubmitView(NativeView):
    async def on_post(self, request: Request, ref: str) -> Payload:
        body = request.body
        # A client picks a new boundary for each attempt at the same form.
        if boundary := (request.content_params or {}).get("boundary"):
            body = body.replace(boundary.encode(), b"")
        content = request.META.get("QUERY_STRING", "").encode(), body
        keep = Keep(request.headers.get("Idempotency-Key", ""), content)
        answer = await submit(**self.arguments(ref), keep=keep, routing=self.routing)
        if not answer.call.items.blocks:
            return _answered(answer)
        location = {"Location": f"/api/v1/requests/{answer.id}"}
        return Payload({"id": answer.id, "status": "pending"}, 202, headers=location)


class RequestView(NativeView):
    async def on_get(self, request: Request, id: str) -> Payload:
        caller = await current_caller(str(request.auth))
        await hub().requests.wait(id, caller.id, _seconds(request.query_params.get("wait", "0")))
        return await _stored(id)

    async def on_delete(self, request: Request, id: str) -> Payload:
        caller = await current_caller(str(request.auth))
        await hub().requests.cancel(id, caller.id)
        return await _stored(id)


def _answered(answer: Answer, with_outputs: bool = True) -> Payload:
    version, results = answer.version, answer.results
    entries = native.result_entries(answer.call.item_ids, results, with_outputs)
    body = _body(answer.id, version.model, version.number, results, entries)
    if answer.steps:
        body["steps"] = answer.steps
    if answer.trace:
        for index, entry in enumerate(entries):
            entry["trace"] = answer.trace.of(index)
    return Payload(body, native.reply_status(results))


async def _stored(id: str) -> Payload:
    header, results = await hub().requests.read(id)
    entries = native.result_entries(header.item_ids, results)
    body = _body(id, header.model, header.version, results, entries)
    return Payload(body | {"steps": header.steps} if header.steps else body)


def _body(id: str, model: str, number: int, results: Items, entries: list[Any]) -> dict[str, Any]:
    ended = len(results.errors) + sum([len(block.indexes) for block in results.blocks])
    return {
        "id": id,
        "model": model,
        "version": number,
        "status": "done" if ended == results.count else "pending",
        "errors": len(results.errors),
        "results": entries,
    }


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise BadRequest("expected a number of seconds, 0 or more", "wait")
    return min(seconds, MAX_WAIT_SECONDS)
