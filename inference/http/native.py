"""The native API's DRF views."""

import math
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import BaseSerializer

from batchline.codecs import json_tensors, native
from batchline.core.checks import check_output_names
from batchline.core.errors import BadRequest
from batchline.core.items import Items
from batchline.core.versions import Version
from inference.access import current_caller
from inference.http.bridges import LoopView
from inference.http.edge import JSON, LIMITS
from inference.hub import hub
from inference.submit import Answer, Call, Keep, submit, validate

MAX_WAIT_SECONDS = 300


class ItemsParser(BaseParser):
    media_type = JSON

    def parse(  # type: ignore[override]
        self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None
    ) -> native.NativeRequest:
        return native.read_request(parser_context["request"].body, LIMITS)


class ArrayRenderer(BaseRenderer):
    """JSON in which values may be arrays."""

    media_type = JSON
    format = "json"
    charset = None

    def render(
        self,
        data: Any,
        accepted_media_type: str | None = None,
        renderer_context: Mapping[str, Any] | None = None,
    ) -> bytes:
        return json_tensors.encode(data)


class CallSerializer(BaseSerializer[Call]):
    """Hands the items to the core check, in place of a field for each number."""

    def to_internal_value(self, data: Any) -> Call:
        if not isinstance(data, native.NativeRequest):
            raise BadRequest('the body is empty; expected {"items": [{"inputs": {…}}]}')
        signature = self.context["version"].signature
        outputs = check_output_names(signature, data.outputs) if data.outputs else ()
        return Call(data.check(signature, LIMITS), outputs, data.timeout_ms, data.ids)


class NativeView(LoopView):
    parser_classes = (ItemsParser,)
    renderer_classes = (ArrayRenderer,)

    def arguments(self, request: Request, ref: str) -> dict[str, Any]:
        """What `submit` and `validate` take."""
        prepare = partial(self._prepare, request)
        return {"token": request.auth, "ref": ref, "prepare": prepare, "size": len(request.body)}

    def _prepare(self, request: Request, version: Version) -> Call:
        return CallSerializer(context={"version": version}).to_internal_value(request.data)


class PredictView(NativeView):
    async def on_post(self, request: Request, ref: str) -> Response:
        return _answered(await submit(**self.arguments(request, ref), gone=self.gone))


class ValidateView(NativeView):
    async def on_post(self, request: Request, ref: str) -> Response:
        return _answered(await validate(**self.arguments(request, ref)), with_outputs=False)


class SubmitView(NativeView):
    async def on_post(self, request: Request, ref: str) -> Response:
        keep = Keep(request.headers.get("Idempotency-Key", ""), request.body)
        answer = await submit(**self.arguments(request, ref), keep=keep)
        if not answer.call.items.blocks:
            return _answered(answer)
        location = {"Location": f"/api/v1/requests/{answer.id}"}
        return Response({"id": answer.id, "status": "pending"}, 202, headers=location)


class RequestView(NativeView):
    async def on_get(self, request: Request, id: str) -> Response:
        caller = await current_caller(str(request.auth))
        await hub().requests.wait(id, caller.id, _seconds(request.query_params.get("wait", "0")))
        return await _stored(id)

    async def on_delete(self, request: Request, id: str) -> Response:
        caller = await current_caller(str(request.auth))
        await hub().requests.cancel(id, caller.id)
        return await _stored(id)


def _answered(answer: Answer, with_outputs: bool = True) -> Response:
    version, results = answer.version, answer.results
    entries = native.result_entries(answer.call.item_ids, results, with_outputs)
    body = _body(answer.id, version.model, version.number, results, entries)
    return Response(body, native.reply_status(results))


async def _stored(id: str) -> Response:
    header, results = await hub().requests.read(id)
    entries = native.result_entries(header.item_ids, results)
    return Response(_body(id, header.model, header.version, results, entries))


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
