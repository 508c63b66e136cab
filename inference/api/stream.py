"""Serves the native API's `/stream` route, which sends generated text as server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec.structs import asdict

from batchline.codecs.generation import EVENT_STREAM, event
from batchline.codecs.native import json_body
from batchline.codecs.native.errors import error_body
from batchline.core.data.generation import Piece
from batchline.core.versions import Version
from inference.api.serializers import InferenceSerializer
from inference.http.routes import LIMITS, Reply, Request, Route
from inference.serving.streaming import Stream
from inference.serving.submit import CheckedRequest


async def _stream(request: Request) -> Reply:
    asked = json_body.read_request(await request.body(), LIMITS)

    def prepare(version: Version) -> CheckedRequest:
        call = InferenceSerializer(data=asked, context={"version": version}).checked_request()
        # Without a rolling batch, the stream is made from the outputs, so all are needed.
        call.outputs = call.outputs if version.inspection.rolling else ()
        return call

    last_event_id = request.header(b"last-event-id")
    stream = await Stream.open(request, request.params["ref"], prepare, last_event_id)
    events = _events(stream, asked.ids)
    return await stream.reply(events, EVENT_STREAM, lambda e: event(error_body(e), event="error"))


async def _events(stream: Stream, ids: list[str]) -> AsyncGenerator[bytes, None]:
    """Yield a `token` event for each piece of text, then a `done` event with the results."""
    async with aclosing(stream.pieces(resumable=True)) as pieces:
        async for index, piece in pieces:
            place = {"id": stream.event_id} if stream.version.inspection.rolling else {}
            yield event(_token(ids[index], piece), event="token", **place)
    answer = stream.answer
    errors = answer.results.errors
    if len(errors) == len(ids):
        raise errors[0]
    done = {
        "id": answer.id,
        "model": answer.version.model,
        "version": answer.version.number,
        "status": "done",
        "errors": len(errors),
        "results": json_body.item_results_of(ids, answer.results),
    }
    yield event(done, event="done")


def _token(id: str, piece: Piece) -> dict[str, Any]:
    fields = {
        "id": id,
        "text": piece.text,
        "reasoning": piece.reasoning or None,
        "tool_calls": [*map(asdict, piece.calls)] or None,
        "token_id": piece.token_id,
        "logprob": piece.logprob,
        "finish_reason": piece.finish_reason,
    }
    return {name: value for name, value in fields.items() if value is not None}


ROUTES = [Route("POST", "/api/v1/models/(?P<ref>[^/]+)/stream", _stream)]
