"""Defines the native API's DRF views: predict, validate, and stored requests."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

from django.http import HttpRequest
from django.http.request import HttpHeaders
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from batchline.codecs.native import binary_form, json_body
from batchline.codecs.native.output_columns import COLUMNS_HEADER, output_columns
from batchline.codecs.tensors import binding, formats, json_tensors
from batchline.core.data.items import Items, join_alike
from batchline.core.errors import BadRequest, BatchlineError, Forbidden, NotFound
from batchline.core.releases.policies import ROUTING_HEADER
from batchline.core.request_ids import REQUEST_ID_HEADER
from batchline.core.versions import Version
from batchline.path_prefix import prefixed
from batchline.store.results.stored_requests import StoredHeader
from inference.api.bodies import read_body
from inference.api.serializers import InferenceSerializer
from inference.http.django_bridge import LoopView, Payload
from inference.http.routes import JSON
from inference.protocols.exchange import answer_headers
from inference.serving.auth import cached_pair, current_caller
from inference.serving.context import serving_context
from inference.serving.storing import StoreRequest
from inference.serving.submit import Answer, CheckedRequest, submit, validate

MAX_WAIT_SECONDS = 300
_COLUMNS_KEY = HttpHeaders.to_wsgi_name(COLUMNS_HEADER)


class ItemsParser(BaseParser):
    """Parses a body of any media type with `read_body`. An empty body gives an empty dict."""

    media_type = "*/*"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None
    ) -> Any:
        request = parser_context["request"]._request
        return read_body(request) if request.body else {}


class OneParserRequest(Request):
    """A DRF request whose `data` comes straight from the view's only parser.

    DRF's choice of a parser and its handling of forms take as long as checking a small request.
    """

    parsed: Any = None

    @property
    def data(self) -> Any:
        """Parse the body once, and return the same data or raise the same error each time."""
        if self.parsed is None:
            (parser,) = self.parsers or ()
            try:
                self.parsed = parser.parse(self._request, None, self.parser_context)  # type: ignore[arg-type]
            except BatchlineError as error:
                self.parsed = error.bare()
        if isinstance(self.parsed, BatchlineError):
            raise self.parsed.bare()
        return self.parsed


class ArrayRenderer(BaseRenderer):
    """Renders JSON whose values may be numpy arrays. Bytes pass through unchanged."""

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


class NativeView(LoopView):
    """The base of the native API's views, which parses a body and validates it.

    A view cannot validate before it knows the version, so it passes `prepare` to `submit`, which
    resolves the version and calls back.
    """

    parser_classes = (ItemsParser,)
    renderer_classes = (ArrayRenderer,)
    takes_callback = True

    def initialize_request(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Request:
        return OneParserRequest(
            request, self.get_parsers(), self.get_authenticators(), self.get_content_negotiator()
        )

    def arguments(self, ref: str) -> dict[str, Any]:
        """Return the arguments that `submit` and `validate` have in common."""
        size = len(self.request._request.body)
        return {"token": self.request.auth, "ref": ref, "prepare": self.prepare, "size": size}

    def routing(self) -> str:
        """Return the caller's routing key, which keeps it on one side of a traffic split."""
        return self.request.headers.get(ROUTING_HEADER, "")

    def prepare(self, version: Version) -> CheckedRequest:
        """Validate the body against `version`. Raises the error that refuses the request."""
        context = {"version": version, "stored": self.takes_callback}
        return InferenceSerializer(data=self.request.data, context=context).checked_request()


class PredictView(NativeView):
    """Runs the items and replies with a result for each.

    The reply is JSON, unless `Accept` names the binary format or a tensor format. A tensor format
    has no place for an item's error, so one bad item then fails the request.
    """

    tensor_format: str | None = None
    takes_callback = False

    async def on_post(self, request: Request, ref: str) -> Payload:
        accepted = request._request.META.get("HTTP_ACCEPT")
        if accepted and formats.media_type(accepted) in formats.FORMATS:
            self.tensor_format = formats.media_type(accepted)
        answer = await submit(
            **self.arguments(ref), disconnected=self.disconnected, routing=self.routing
        )
        if self.tensor_format is None:
            binary = accepted == binary_form.MEDIA_TYPE
            return answered(answer, binary=binary, with_columns=_wants_columns(request))
        tensors = binding.gather(answer.results, getattr(request.data, "stacked", True))
        content = formats.write(tensors, self.tensor_format, request.body)
        return Payload(content, headers=answer_headers(answer), content_type=self.tensor_format)

    def prepare(self, version: Version) -> CheckedRequest:
        call = super().prepare(version)
        if self.tensor_format:
            binding.raise_first_error(call.items)
            formats.check_reply_format(self.tensor_format, version.signature, call.outputs)
        return call


class ValidateView(NativeView):
    """Checks the items against the version's signature, without running them."""

    async def on_post(self, request: Request, ref: str) -> Payload:
        return answered(await validate(**self.arguments(ref)), with_outputs=False)


class SubmitView(NativeView):
    """Stores a request to run in the background, and replies 202 with its id.

    A repeat with the same `Idempotency-Key` gets the earlier id. If no item is valid, nothing is
    stored and the reply holds the errors.
    """

    async def on_post(self, request: Request, ref: str) -> Payload:
        body = request.body
        # A client picks a new boundary for each attempt at the same form.
        if boundary := (request.content_params or {}).get("boundary"):
            body = body.replace(boundary.encode(), b"")
        content = request.META.get("QUERY_STRING", "").encode(), body
        store = StoreRequest(request.headers.get("Idempotency-Key", ""), content)
        id = await store.earlier_id(str(request.auth), ref)
        if id is None:
            answer = await submit(**self.arguments(ref), store=store, routing=self.routing)
            if not answer.checked.items.blocks:
                return answered(answer)
            id = answer.id
        headers = {"Location": prefixed(f"/api/v1/requests/{id}"), REQUEST_ID_HEADER: id}
        return Payload({"id": id, "status": "pending"}, 202, headers=headers)


class RequestView(NativeView):
    """Reads a stored request's results, waits for them, or cancels the request."""

    async def on_get(self, request: Request, id: str) -> Payload:
        caller = await current_caller(str(request.auth))
        seconds = _seconds(request.query_params.get("wait", "0"))
        found = await serving_context().requests.wait(id, caller.id, seconds, self.disconnected)
        return await _stored(id, request, *found)

    async def on_delete(self, request: Request, id: str) -> Payload:
        caller = await current_caller(str(request.auth))
        found = await serving_context().requests.cancel(id, caller.id)
        return await _stored(id, request, *found)


def _wants_columns(request: Request) -> bool:
    return _COLUMNS_KEY in request._request.META


def answered(
    answer: Answer, with_outputs: bool = True, binary: bool = False, with_columns: bool = False
) -> Payload:
    """Build the reply to a request whose results are at hand."""
    version, results = answer.version, answer.results
    item_results = json_body.item_results_of(
        answer.checked.item_ids, results, with_outputs and not binary
    )
    body = _body(answer.id, version.model, version.number, results, item_results)
    if answer.steps:
        body["steps"] = answer.steps
    if with_columns:
        body["columns"] = output_columns(version.signature, answer.checked.outputs)
    if answer.trace:
        for index, result in enumerate(item_results):
            result["trace"] = answer.trace.of(index)
    status = json_body.reply_status(results)
    return _binary(body, results, status) if binary else Payload(body, status)


async def _stored(id: str, request: Request, header: StoredHeader, results: Items) -> Payload:
    """Build the reply from what a stored request has so far."""
    binary = request._request.META.get("HTTP_ACCEPT") == binary_form.MEDIA_TYPE
    item_results = json_body.item_results_of(header.item_ids, results, not binary)
    body = _body(id, header.model, header.version, results, item_results)
    if header.steps:
        body["steps"] = header.steps
    if _wants_columns(request):
        # The results outlive their version.
        with suppress(NotFound, Forbidden):
            _, version = await cached_pair(str(request.auth), f"{header.model}@{header.version}")
            given = dict.fromkeys(name for block in results.blocks for name in block.tensors)
            body["columns"] = output_columns(version.signature, [*given])
    payload = _binary(body, results, 200) if binary else Payload(body)
    return payload._replace(headers={REQUEST_ID_HEADER: id})


def _binary(body: dict[str, Any], results: Items, status: int) -> Payload:
    message = binary_form.BinaryMessage(json_tensors.encode(body), join_alike(results.blocks))
    return Payload(binary_form.encode(message), status, content_type=binary_form.MEDIA_TYPE)


def _body(
    id: str, model: str, number: int, results: Items, item_results: list[Any]
) -> dict[str, Any]:
    ended = len(results.errors) + sum([len(block.indexes) for block in results.blocks])
    return {
        "id": id,
        "model": model,
        "version": number,
        "status": "done" if ended == results.count else "pending",
        "errors": len(results.errors),
        "results": item_results,
    }


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise BadRequest("expected a number of seconds, 0 or more", "wait")
    return min(seconds, MAX_WAIT_SECONDS)
