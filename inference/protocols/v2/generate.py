"""Serves Triton's `generate` and `generate_stream` routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import Raw

from batchline.codecs import strict_json
from batchline.codecs.generation import EVENT_STREAM, event, finished_rows, prompt_items, renamed
from batchline.codecs.native.json_body import read_parameters
from batchline.codecs.tensors import json_sizes
from batchline.core.errors import BatchlineError
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, Route, json_reply
from inference.protocols.exchange import (
    answer_headers,
    answer_to,
    plain_body,
    ref_of,
    string_error,
    text_of,
)
from inference.serving.streaming import Stream
from inference.serving.submit import CheckedRequest

_MODEL = "/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
# As Triton's vLLM and TensorRT-LLM backends spell them.
_OTHER_NAMES = {"max_tokens": "max_new_tokens", "random_seed": "seed", "stop_words": "stop"}


class GenerateBody(msgspec.Struct):
    """The JSON of a generate request."""

    text_input: str
    id: str | None = None
    parameters: Raw = Raw(b"null")


_BODY = msgspec.json.Decoder(GenerateBody)
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


class _ParsedGenerate:
    """A parsed generate request. Parameters may be in `parameters`, or beside `text_input`."""

    def __init__(self, body: bytes) -> None:
        json_sizes.check_strings(body, LIMITS)
        self._body = strict_json.decode(body, _BODY)
        fields = strict_json.decode(body, _FIELDS)
        beside = {
            name: raw for name, raw in fields.items() if name not in GenerateBody.__struct_fields__
        }
        given = read_parameters(Raw(msgspec.json.encode(beside)), LIMITS)
        given |= read_parameters(self._body.parameters, LIMITS)
        # The route decides whether the reply is streamed.
        given.pop("stream", None)
        self._parameters = {_OTHER_NAMES.get(name, name): value for name, value in given.items()}
        if isinstance(stop := self._parameters.get("stop"), str):
            self._parameters["stop"] = [stop]

    def prepare(self, version: Version) -> CheckedRequest:
        rows = [{"prompt": self._body.text_input}]
        return CheckedRequest(prompt_items(version, rows, [self._parameters], LIMITS))

    def response(self, version: Version, text: str) -> dict[str, Any]:
        own = {} if self._body.id is None else {"id": self._body.id}
        named = {"model_name": version.model, "model_version": str(version.number)}
        return own | named | {"text_output": text}


async def _generate(request: Request) -> Reply:
    body = await plain_body(request)
    asked = _ParsedGenerate(body)
    answer = await answer_to(request, ref_of(request), asked.prepare, len(body))
    (outputs,) = finished_rows(answer.results)
    content = asked.response(answer.version, outputs["text"].item())
    return json_reply(content, headers=answer_headers(answer))


async def _generate_stream(request: Request) -> Reply:
    asked = _ParsedGenerate(await plain_body(request))
    stream = await Stream.open(request, ref_of(request), asked.prepare)
    events = _events(stream, asked)
    return await stream.reply(events, EVENT_STREAM, lambda e: event({"error": text_of(e)}))


async def _events(stream: Stream, asked: _ParsedGenerate) -> AsyncGenerator[bytes, None]:
    async with aclosing(stream.pieces()) as pieces:
        async for _, piece in pieces:
            yield event(asked.response(stream.version, piece.text))
    finished_rows(stream.answer.results)


def _error(error: BatchlineError) -> Reply:
    return string_error(renamed(error, {"prompt": "text_input"}))


ROUTES = [
    Route("POST", f"{_MODEL}/generate", _generate, _error),
    Route("POST", f"{_MODEL}/generate_stream", _generate_stream, _error),
]
