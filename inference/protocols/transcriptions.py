"""Serves OpenAI's route for speech to text."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from batchline.codecs.generation import EVENT_STREAM, event, finished_rows, renamed
from batchline.codecs.transcriptions import Transcribe, read_form
from batchline.core.errors import BatchlineError
from batchline.core.versions import Version
from inference.http.routes import Reply, Request, Route
from inference.protocols import forms
from inference.protocols.exchange import answer_headers, answer_to, plain_body
from inference.protocols.openai import error_body, error_reply
from inference.serving.auth import AnyName
from inference.serving.streaming import Stream
from inference.serving.submit import CheckedRequest

_NAMES = {"audio": "file"}


async def _transcribe(request: Request) -> Reply:
    body = await plain_body(request)
    asked = await asyncio.to_thread(_read, body, request.header(b"content-type"))

    def prepare(version: Version) -> CheckedRequest:
        return CheckedRequest(asked.items(version))

    if asked.stream:
        stream = await Stream.open(request, AnyName(asked.model), prepare)
        return await stream.reply(_events(stream), EVENT_STREAM, _error_event)
    answer = await answer_to(request, AnyName(asked.model), prepare, len(body))
    content, content_type = asked.reply(finished_rows(answer.results)[0])
    return Reply(content, 200, content_type, answer_headers(answer))


def _read(body: bytes, content_type: str) -> Transcribe:
    fields, uploads = forms.read_multipart(body, content_type)
    files = {name: [file.read() for file in each] for name, each in uploads.lists()}
    return read_form(dict(fields.lists()), files)


async def _events(stream: Stream) -> AsyncGenerator[bytes, None]:
    """Yield the text of each window as it is finished, and then the whole text."""
    async with aclosing(stream.pieces()) as pieces:
        async for _, piece in pieces:
            if piece.text:
                yield event({"type": "transcript.text.delta", "delta": piece.text})
    (outputs,) = finished_rows(stream.answer.results)
    yield event({"type": "transcript.text.done", "text": outputs["text"].item()})
    yield b"data: [DONE]\n\n"


def _error_event(error: BatchlineError) -> bytes:
    return event(error_body(renamed(error, _NAMES)))


def _error(error: BatchlineError) -> Reply:
    return error_reply(renamed(error, _NAMES))


ROUTES = [Route("POST", "/v1/audio/transcriptions", _transcribe, _error)]
