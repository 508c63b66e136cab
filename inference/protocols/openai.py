"""Serves OpenAI's routes for completions, chat, responses and embeddings.

`/v1/models` is also a path of KServe's, so `kserve_v1` serves it with the keys of both.
"""

import re
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from batchline.codecs.generation import EVENT_STREAM, event, finished_rows, renamed
from batchline.codecs.native.errors import error_headers
from batchline.codecs.openai import replies, requests
from batchline.codecs.openai.requests import (
    Chat,
    Completion,
    Embed,
    Generate,
    OpenAIRequest,
    UnsupportedOption,
)
from batchline.codecs.openai.response_replies import Event, ResponseWriter
from batchline.codecs.openai.response_requests import Respond
from batchline.core.errors import BatchlineError, RetryLater
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, Route, json_reply
from inference.protocols.exchange import (
    answer_headers,
    answer_to,
    bounded_json,
    status_of,
    text_of,
)
from inference.serving.auth import AnyName
from inference.serving.context import serving_context
from inference.serving.streaming import Stream
from inference.serving.submit import Answer, CheckedRequest
from registry.models import RegisteredModel

T = TypeVar("T", bound=OpenAIRequest)

_NAMES = {
    "conversation": "messages",
    "parameters.json_schema": "response_format",
    "parameters.max_new_tokens": "max_tokens",
}
_RESPONSE_NAMES = {
    "conversation": "input",
    "messages": "input",
    "parameters.json_schema": "text.format",
    "parameters.max_new_tokens": "max_output_tokens",
    "parameters.reasoning_effort": "reasoning.effort",
}
# The start of a place within a chat's option, which a request for a response has one level higher.
_NESTED_FORMAT = re.compile(r"^parameters\.response_format(\.json_schema)?")
_NESTED_TOOL = re.compile(r"^(tools\[\d+]|tool_choice)\.(function|allowed_tools)\b")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


async def model_objects(names: list[str]) -> list[dict[str, Any]]:
    """Return OpenAI's description of each named model."""
    created = await serving_context().registry_cache.get(_creation_times)
    return [
        {"id": name, "object": "model", "created": created.get(name, 0), "owned_by": "batchline"}
        for name in names
    ]


def _creation_times() -> dict[str, int]:
    rows = RegisteredModel.objects.values_list("name", "created_at")
    return {name: int(moment.timestamp()) for name, moment in rows}


async def _read(request: Request, kind: type[T]) -> tuple[T, int]:
    """Return what a request asks, and the size of its body."""
    body = await bounded_json(request)
    return requests.read(body, kind), len(body)


async def _answer(request: Request, asked: Generate | Embed, size: int) -> Answer:
    return await answer_to(request, AnyName(asked.model), partial(_checked, asked), size)


async def _open_stream(request: Request, asked: Generate) -> Stream:
    return await Stream.open(request, AnyName(asked.model), partial(_checked, asked))


def _checked(asked: Generate | Embed, version: Version) -> CheckedRequest:
    return CheckedRequest(asked.items(version, LIMITS))


async def _generate(kind: type[Generate], request: Request) -> Reply:
    asked, size = await _read(request, kind)
    if asked.stream:
        stream = await _open_stream(request, asked)
        chunks = _chunks(stream, asked)
        return await stream.reply(chunks, EVENT_STREAM, lambda error: event(error_body(error)))
    answer = await _answer(request, asked, size)
    writer = replies.Writer(asked, answer.version, answer.id, int(time.time()))
    return json_reply(writer.whole(finished_rows(answer.results)), headers=answer_headers(answer))


async def _chunks(stream: Stream, asked: Generate) -> AsyncGenerator[bytes, None]:
    writer = replies.Writer(asked, stream.version, stream.id, int(time.time()))
    async with aclosing(stream.pieces()) as pieces:
        async for index, piece in pieces:
            yield event(writer.chunk(index, piece))
    rows = finished_rows(stream.answer.results)
    if asked.stream_options and asked.stream_options.include_usage:
        yield event(writer.usage_chunk(rows))
    yield b"data: [DONE]\n\n"


async def _respond(request: Request) -> Reply:
    asked, size = await _read(request, Respond)
    if not asked.stream:
        answer = await _answer(request, asked, size)
        (row,) = finished_rows(answer.results)
        writer = ResponseWriter(asked, answer.version, answer.id, int(time.time()))
        return json_reply(writer.whole(row), headers=answer_headers(answer))
    stream = await _open_stream(request, asked)
    writer = ResponseWriter(asked, stream.version, stream.id, int(time.time()))

    def failure(error: BatchlineError) -> bytes:
        code = "invalid_prompt" if status_of(error) == 400 else "server_error"
        return _named(writer.fail(code, text_of(_as_in_response(error))))

    return await stream.reply(_response_events(stream, writer), EVENT_STREAM, failure)


async def _response_events(stream: Stream, writer: ResponseWriter) -> AsyncGenerator[bytes, None]:
    async with aclosing(stream.pieces()) as pieces:
        async for _, piece in pieces:
            if chunk := _named(writer.add(piece)):
                yield chunk
    (row,) = finished_rows(stream.answer.results)
    yield _named(writer.finish(row))


def _named(events: Iterable[Event]) -> bytes:
    return b"".join([event(each, event=each["type"]) for each in events])


async def _embed(request: Request) -> Reply:
    asked, size = await _read(request, Embed)
    answer = await _answer(request, asked, size)
    content = replies.embeddings(asked, answer.version, finished_rows(answer.results))
    return json_reply(content, headers=answer_headers(answer))


def error_body(error: BatchlineError) -> dict[str, Any]:
    """Return an error in OpenAI's form."""
    status = status_of(error)
    error = _renamed(error, _NAMES)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param = error.path and error.path.removeprefix("parameters.")
    return {"error": {"message": text_of(error), "type": kind, "param": param, "code": error.code}}


def error_reply(error: BatchlineError) -> Reply:
    # The client would else repeat an item that failed, or one that crashed a worker.
    retry = {"X-Should-Retry": "true" if isinstance(error, RetryLater) else "false"}
    return json_reply(error_body(error), status_of(error), error_headers(error) | retry)


def _renamed(error: BatchlineError, names: dict[str, str]) -> BatchlineError:
    return error if isinstance(error, UnsupportedOption) else renamed(error, names)


def _as_in_response(error: BatchlineError) -> BatchlineError:
    path = error.path or ""
    flat = _NESTED_TOOL.sub(r"\1", _NESTED_FORMAT.sub("text.format", path))
    return _renamed(error, ({path: flat} if flat != path else {}) | _RESPONSE_NAMES)


def _response_error(error: BatchlineError) -> Reply:
    return error_reply(_as_in_response(error))


def _embedding_error(error: BatchlineError) -> Reply:
    return error_reply(_renamed(error, {"text": "input"}))


ROUTES = [
    Route("POST", "/v1/completions", partial(_generate, Completion), error_reply),
    Route("POST", "/v1/chat/completions", partial(_generate, Chat), error_reply),
    Route("POST", "/v1/responses", _respond, _response_error),
    Route("POST", "/v1/embeddings", _embed, _embedding_error),
]
