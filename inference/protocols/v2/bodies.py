"""Handles the headers that give the layout and compression of a /v2 request or reply."""

import asyncio

from batchline.codecs import compression
from batchline.codecs.oip import rest
from batchline.core.errors import BadRequest
from inference.http.routes import Reply, Request

LENGTH_HEADER = rest.LENGTH_HEADER.lower().encode()
# Above this size, compressing takes longer than handing the work to a thread.
_THREAD_BYTES = 2**14


def json_length(request: Request) -> int | None:
    """Return the length of the JSON before the binary tensors, or None if no header gives it."""
    length = request.header(LENGTH_HEADER)
    if length and not (length.isdecimal() and len(length) < 20):
        raise BadRequest("expected a number of bytes", rest.LENGTH_HEADER)
    return int(length) if length else None


def reply(content: bytes, head: int | None) -> Reply:
    """Return an infer reply. `head` is the length of the JSON, if binary tensors follow it."""
    if head is None:
        return Reply(content)
    return Reply(content, 200, "application/octet-stream", {rest.LENGTH_HEADER: str(head)})


def coding(request: Request) -> str | None:
    """Return the compression to use for the reply, or None if the caller accepts none."""
    accepted = request.header(b"accept-encoding")
    return compression.choose_coding(accepted) if accepted else None


async def compressed(reply: Reply, coding: str) -> Reply:
    """Compress a successful reply's body in place, and return the reply."""
    content = reply.body
    if reply.status == 200 and isinstance(content, bytes):
        reply.headers["Content-Encoding"] = coding
        if len(content) > _THREAD_BYTES:
            reply.body = await asyncio.to_thread(compression.compress, content, coding)
        else:
            reply.body = compression.compress(content, coding)
    return reply
