"""Carries generated text piece by piece: a worker adds to a list, and a web process reads it."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
import redis
import redis.asyncio

from batchline.core.data.generation import Piece
from batchline.store import keys
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.pipelined import AsyncPipelinedConnection, PipelinedConnection
from batchline.store.queue import messages
from batchline.store.queue.replies import ReplyListener
from batchline.store.scripts import Command, Script

# How long a stream outlives its request, for a caller who comes back.
RESUME_MS = 60_000
PAGE = 1024

_STREAMS = Script("streams")


class Streamed(msgspec.Struct, array_like=True, gc=False):
    """One piece in a token stream, with the index of the item that it belongs to."""

    format: int
    index: int
    piece: Piece


_decode = msgspec.msgpack.Decoder(Streamed).decode


class Verdict(IntEnum):
    """Tells a worker whether to go on generating an item."""

    GO_ON = 0
    # Its entry was cancelled, closed, or handed to another worker.
    LOST = 1
    # Its caller's web process has died, or a resumed request has taken the stream over.
    UNWANTED = 2


class Place(NamedTuple):
    """Identifies a claimed item: its entry, its stream (or ""), and its index in its request."""

    entry: str
    stream: str
    item: int


class StreamWriter:
    """Adds a worker's pieces to token streams, from one thread."""

    def __init__(self, client: redis.Redis, consumer: str) -> None:
        self._connection = PipelinedConnection(client, [_STREAMS])
        self._me = {"consumer": consumer, "resume_ms": RESUME_MS}

    def join(self, queue: str, place: Place) -> list[Piece]:
        """Shut out any earlier writer of this item, and return the pieces that it added."""
        args = {"queue": queue, "join": place.entry, "stream": place.stream, "index": place.item}
        (stored,) = self._connection.exchange(_STREAMS.command(self._me | args))
        return [each.piece for each in map(_decode, stored) if each.index == place.item]

    def add(self, queue: str, news: Sequence[tuple[Place, Sequence[Piece]]]) -> list[Verdict]:
        """Add each item's new pieces, unless its verdict is to stop."""
        items = [(*place, len(pieces)) for place, pieces in news]
        values = [
            messages.encode(Streamed(messages.FORMAT, place.item, piece))
            for place, pieces in news
            for piece in pieces
        ]
        command = _STREAMS.command(self._me | {"queue": queue, "items": items}, values)
        return [Verdict(code) for code in self._connection.exchange(command)[0]]

    def close(self) -> None:
        self._connection.close()


class StreamReader:
    """Reads token streams for a web process. The reads of one turn of the loop share a write."""

    def __init__(self, client: redis.asyncio.Redis, listener: ReplyListener) -> None:
        self._connection = AsyncPipelinedConnection(client)
        self._listener = listener
        self._asked: list[tuple[Command, asyncio.Future[Any] | None]] = []
        self._work = asyncio.Event()

    def watching(self, stream: str) -> AbstractContextManager[asyncio.Event]:
        """Give an event that is set when a worker adds to the stream of a request made here."""
        return self._listener.watching(stream)

    async def read(self, stream: str, start: int) -> list[Streamed]:
        """Return up to PAGE pieces, from `start` on. Raises Unavailable if Redis fails."""
        future = asyncio.get_running_loop().create_future()
        self._ask((b"LRANGE", _key(stream), start, start + PAGE - 1), future)
        return [_decode(stored) for stored in await future]

    def release(self, stream: str, resumable: bool) -> None:
        """Delete a stream that nobody reads: at once, or after RESUME_MS if it is `resumable`."""
        for key in (_key(stream), f"{_key(stream)}:writers"):
            self._ask((b"PEXPIRE", key, RESUME_MS if resumable else 0), None)

    async def run(self) -> None:
        """Send the waiting commands until cancelled. It must run for any read to finish."""
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                asked, self._asked = self._asked, []
                try:
                    replies = await self._exchange([command for command, _ in asked])
                except REDIS_ERRORS as error:
                    replies = [unavailable(error) for _ in asked]
                for (_, future), reply in zip(asked, replies, strict=True):
                    if future and not future.done():
                        failed = isinstance(reply, Exception)
                        future.set_exception(reply) if failed else future.set_result(reply)
        finally:
            await self._connection.close()

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        # The connection may have died while idle, and these commands can be repeated.
        with suppress(*REDIS_ERRORS):
            return await self._connection.exchange(*commands)
        return await self._connection.exchange(*commands)

    def _ask(self, command: Command, future: asyncio.Future[Any] | None) -> None:
        self._asked.append((command, future))
        self._work.set()


def _key(stream: str) -> str:
    return f"{keys.PREFIX}tokens:{stream}"
