"""Serves OpenAI's routes for completions, chat and embeddings.

`/v1/models` is also a path of KServe's, so `kserve_v1` serves it with the keys of both.
"""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from batchline.codecs.generation import EVENT_STREAM, event, finished_rows, renamed
from batchline.codecs.native.errors import error_headers
from batchline.codecs.openai import replies, requests
from batchline.codecs.openai.requests import Chat, Completion, Embed, Generate
from batchline.codecs.tensors import json_sizes
from batchline.core.errors import BatchlineError, RetryLater
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, Route, json_reply
from inference.protocols.exchange import answer_headers, plain_body, status_of, text_of
from inference.serving.context import serving_context
from inference.serving.streaming import Stream
from inference.serving.submit import CheckedRequest, submit
from registry.models import RegisteredModel

_NAMES = {"parameters.max_new_tokens": "max_tokens", "text": "input"}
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


async def _generate(kind: type[Generate], request: Request) -> Reply:
    body = await plain_body(request)
    json_sizes.check_values(body, LIMITS)
    asked = requests.read(body, kind)

    def prepare(version: Version) -> CheckedRequest:
        return CheckedRequest(asked.items(version, LIMITS))

    if asked.stream:
        stream = await Stream.open(request, asked.model, prepare)
        return await stream.reply(
            _chunks(stream, asked), EVENT_STREAM, lambda e: event(error_body(e))
        )
    answer = await submit(
        request.token,
        asked.model,
        prepare,
        disconnected=request.disconnected,
        size=len(body),
        routing=request.routing,
    )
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


async def _embed(request: Request) -> Reply:
    body = await plain_body(request)
    json_sizes.check_values(body, LIMITS)
    asked = requests.read(body, Embed)

    def prepare(version: Version) -> CheckedRequest:
        return CheckedRequest(asked.items(version, LIMITS))

    answer = await submit(
        request.token,
        asked.model,
        prepare,
        disconnected=request.disconnected,
        size=len(body),
        routing=request.routing,
    )
    content = replies.embeddings(asked, answer.version, finished_rows(answer.results))
    return json_reply(content, headers=answer_headers(answer))


def error_body(error: BatchlineError) -> dict[str, Any]:
    """Return an error in OpenAI's form."""
    status = status_of(error)
    error = renamed(error, _NAMES)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param = error.path and error.path.removeprefix("parameters.")
    return {"error": {"message": text_of(error), "type": kind, "param": param, "code": error.code}}


def error_reply(error: BatchlineError) -> Reply:
    # The client would else repeat an item that failed, or one that crashed a worker.
    retry = {"X-Should-Retry": "true" if isinstance(error, RetryLater) else "false"}
    return json_reply(error_body(error), status_of(error), error_headers(error) | retry)


ROUTES = [
    Route("POST", "/v1/completions", partial(_generate, Completion), error_reply),
    Route("POST", "/v1/chat/completions", partial(_generate, Chat), error_reply),
    Route("POST", "/v1/embeddings", _embed, error_reply),
]
