"""Reads generated text as it arrives, and resumes the stream if its connection breaks."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec

from batchline.client.base_connection import BaseConnection, read_error
from batchline.client.results import read_document
from batchline.core.errors import BatchlineError, RetryLater, Unavailable


@dataclass(frozen=True, slots=True)
class Token:
    """A piece of generated text for the item `id`. An item's pieces add up to its whole text."""

    id: str
    text: str
    token_id: int | None = None
    logprob: float | None = None
    finish_reason: str | None = None
    reasoning: str = ""
    # Parts of tool calls: `index`, `arguments`, and in a call's first part `id` and `name`.
    tool_calls: tuple[dict[str, Any], ...] = ()


async def read_tokens(
    connection: BaseConnection, path: str, content: bytes, headers: dict[str, str | bytes]
) -> AsyncGenerator[Token, None]:
    """Yield a stream's tokens. After a break, resume from the last event, if it had an id."""
    failures, resumable = 0, True
    while True:
        try:
            chunks = connection.chunks("POST", path, content=content, headers=headers)
            async with aclosing(_events(chunks)) as events:
                async for event in events:
                    name, data = event.get(b"event"), event.get(b"data", b"")
                    if name == b"token":
                        failures, resumable = 0, b"id" in event
                        headers = headers | {"Last-Event-ID": event.get(b"id", b"")}
                        yield msgspec.json.decode(data, type=Token)
                    elif name == b"done":
                        read_document(data).raise_for_errors()
                        return
                    elif name == b"error":
                        raise read_error(data) or BatchlineError("the stream failed")
            raise Unavailable("the stream was cut short", retry_after=0)
        except RetryLater as error:
            if not resumable:
                raise
            await connection.back_off(error, failures)
            failures += 1


async def _events(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[dict[bytes, bytes], None]:
    """Parse server-sent events.

    They are split as bytes, since httpx also ends lines at separators that generated text may hold.
    """
    rest = b""
    async with aclosing(chunks):
        async for chunk in chunks:
            *events, rest = (rest + chunk).split(b"\n\n")
            for event in events:
                yield dict(line.partition(b": ")[::2] for line in event.split(b"\n"))
