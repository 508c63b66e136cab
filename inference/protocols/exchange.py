"""Provides what the protocol handlers share: model references, bodies, headers and errors."""

import asyncio
from collections.abc import Awaitable, Callable

from batchline.codecs import compression
from batchline.codecs.native.errors import STATUS, error_headers
from batchline.codecs.tensors import json_sizes
from batchline.core.errors import BadRequest, BatchlineError, encodable
from batchline.core.pipelines.manifest import without_suffix
from inference.http.routes import LIMITS, Reply, Request, json_reply
from inference.serving.submit import Answer, Prepare, submit

# None of these protocols uses 422.
_STATUS = STATUS | {"invalid_input": 400}


def make_ref(name: str, version: str | None) -> str:
    """Join a model's name and a version, which is a number or an alias, into a reference."""
    name = without_suffix(name)
    return f"{name}@{version}" if version else name


def ref_of(request: Request) -> str:
    """Return the reference that the `seldon-model` header names, or else the path."""
    if seldon_model := request.header(b"seldon-model"):
        return without_suffix(seldon_model)
    return make_ref(request.params["name"], request.params["version"])


async def plain_body(request: Request) -> bytes:
    """Return the request's body, decompressed if it has a `Content-Encoding`."""
    body = await request.body()
    if coding := request.header(b"content-encoding"):
        return await asyncio.to_thread(compression.decompress, body, coding, LIMITS)
    return body


async def bounded_json(request: Request) -> bytes:
    """Return a plain body of JSON, which is refused before it is decoded if it holds too much."""
    body = await plain_body(request)
    json_sizes.check_values(body, LIMITS)
    return body


async def answer_to(request: Request, ref: str, prepare: Prepare, size: int) -> Answer:
    """Submit a request whose caller waits. `size` is the length of its plain body."""
    return await submit(
        request.token,
        ref,
        prepare,
        disconnected=request.disconnected,
        size=size,
        routing=request.routing,
    )


def answer_headers(answer: Answer) -> dict[str, str]:
    """Return headers that name the version, for a body with no place for it."""
    headers = {"Batchline-Version": str(answer.version)}
    if answer.steps:
        headers["Batchline-Steps"] = ", ".join(map("=".join, answer.steps.items()))
    return headers


def status_of(error: BatchlineError) -> int:
    return _STATUS[error.code]


def text_of(error: BatchlineError) -> str:
    return encodable(str(error))


def string_error(error: BatchlineError) -> Reply:
    """Return the error reply of the v1 and v2 protocols."""
    return json_reply({"error": text_of(error)}, status_of(error), error_headers(error))


def unsupported(message: str) -> Callable[[Request], Awaitable[Reply]]:
    """Return a handler that replies 501, for a v1 or v2 route that is not offered."""

    async def handler(request: Request) -> Reply:
        return Reply(string_error(BadRequest(message)).body, 501)

    return handler
