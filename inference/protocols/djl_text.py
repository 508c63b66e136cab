"""Answers on DJL Serving's routes for a version that generates text."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from batchline.codecs.djl.generation import JSON_LINES, NAMES, DjlGenerationRequest, error_line
from batchline.codecs.generation import finished_rows, renamed
from batchline.core.errors import BadRequest, InvalidInput, InvalidOutput, ModelError
from batchline.core.versions import Version
from inference.http.routes import LIMITS, Reply, Request, json_reply
from inference.protocols.exchange import answer_headers, answer_to, text_of
from inference.serving.streaming import Stream
from inference.serving.submit import CheckedRequest


class Generates(Exception):
    """Signals that the version generates text, so that `generate` must answer the request."""


async def generate(request: Request, ref: str, body: bytes) -> Reply:
    """Answer a text generation request, whole or as a stream of JSON lines."""

    def prepare(version: Version) -> CheckedRequest:
        return CheckedRequest(asked.items(version))

    try:
        asked = DjlGenerationRequest(body, LIMITS)
        if asked.stream:
            stream = await Stream.open(request, ref, prepare)
            lines = _lines(stream, asked)
            return await stream.reply(lines, JSON_LINES, lambda e: error_line(text_of(e)))
        answer = await answer_to(request, ref, prepare, len(body))
        content = asked.whole(finished_rows(answer.results))
        return json_reply(content, headers=answer_headers(answer))
    except (BadRequest, InvalidInput, InvalidOutput, ModelError) as error:
        return json_reply({"code": 424, "error": text_of(renamed(error, NAMES))}, 424)


async def _lines(stream: Stream, asked: DjlGenerationRequest) -> AsyncGenerator[bytes, None]:
    async with aclosing(stream.pieces()) as pieces:
        async for _, piece in pieces:
            if not piece.finish_reason:
                yield asked.line(piece)
    (outputs,) = finished_rows(stream.answer.results)
    yield asked.line(piece, outputs)
