"""Reads a web process's reply list, and passes each result to the submission that awaits it."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import redis.asyncio

from batchline.core.data.items import Block
from batchline.core.errors import Unavailable
from batchline.store import keys
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.pipelined import AsyncPipelinedConnection
from batchline.store.queue import messages
from batchline.store.queue.messages import (
    MAX_RESULT_BYTES,
    PIECE_BYTES,
    TOO_LARGE,
    LargeReply,
    Outcome,
)
from batchline.store.queue.submissions import Submission, quick_items
from batchline.store.scripts import PRESENCE

# Workers skip the items of a web process that has not been heard from for this long.
_PRESENCE_MS = 10_000
# Results in a shorter message are not worth counting.
_SMALL_BYTES = 2**13

# By stored request or token stream. The listeners of several Redis servers can share theirs.
Watchers = dict[str, set[asyncio.Event]]


class ReplyListener:
    """The one reader of a web process's replies, which workers send to its `address`.

    A submission must be in `waiting`, under its id, to get its results. A message that starts with
    `!` carries no results: it wakes those who watch that stored request or token stream.
    """

    def __init__(self, client: redis.asyncio.Redis, watchers: Watchers | None = None) -> None:
        self.address = secrets.token_hex(8)
        self.waiting: dict[str, Submission] = {}
        self._watchers = {} if watchers is None else watchers
        self._client = client
        self._connection = AsyncPipelinedConnection(client)
        self._large: asyncio.Queue[LargeReply] = asyncio.Queue()

    async def announce(self) -> bool:
        """Tell workers that this process is alive. Return False if Redis did not know it."""
        args = {"address": self.address, "lease": _PRESENCE_MS}
        return bool(await PRESENCE.run_async(self._client, args))

    async def read(self) -> None:
        """Hand out replies until Redis fails."""
        command = (b"BLMPOP", b"2", b"1", keys.replies(self.address), b"LEFT", b"COUNT", b"256")
        while True:
            (popped,) = await self._connection.exchange(command)
            for message in popped[1] if popped else ():
                if message.startswith(b"!"):
                    for event in self._watchers.get(message[1:].decode(), ()):
                        event.set()
                    continue
                if message.startswith(messages.LARGE_MARK):
                    self._large.put_nowait(messages.decode_large(message))
                    continue
                heard = messages.decode_outcomes(message)
                small = len(message) < _SMALL_BYTES
                for outcome in heard.outcomes:
                    self._deliver(outcome, heard.quick_items, small)

    def _deliver(self, outcome: Outcome, quick: int | None, counted: bool) -> None:
        """Give each request its results. Their memory is reserved, unless it is `counted`."""
        error, submission = outcome.failure(), None
        for request, block in outcome.blocks():
            submission = self.waiting.get(request)
            if submission and (counted or submission.reserve_memory(_size(outcome, block))):
                submission.receive(block, error)
        if submission and quick is not None:
            quick_items[submission.version.uid, submission.lane] = quick

    async def read_large(self) -> None:
        """Fetch large replies one at a time, on a connection that no other reply waits for."""
        connection = AsyncPipelinedConnection(self._client)
        try:
            while True:
                reply = await self._large.get()
                try:
                    await self._fetch(connection, reply)
                    await connection.exchange((b"UNLINK", reply.blob))
                except REDIS_ERRORS as error:
                    if submission := self.waiting.get(reply.request):
                        submission.finish(unavailable(error))
        finally:
            await connection.close()

    async def _fetch(self, connection: AsyncPipelinedConnection, reply: LargeReply) -> None:
        if not (submission := self.waiting.get(reply.request)):
            return
        submission.result_bytes += reply.size
        if submission.result_bytes > MAX_RESULT_BYTES:
            submission.close(TOO_LARGE)
        if not submission.reserve_memory(reply.size):
            return
        message = bytearray()
        while len(message) < reply.size:
            if submission.done.done():
                return
            last = len(message) + PIECE_BYTES - 1
            (piece,) = await connection.exchange((b"GETRANGE", reply.blob, len(message), last))
            if not piece:
                submission.finish(Unavailable("Redis lost the results before they were read"))
            message += piece
        for outcome in messages.decode_outcomes(message).outcomes:
            self._deliver(outcome, None, True)

    @contextmanager
    def watching(self, request_id: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when a stored request ends, or a token stream grows."""
        event = asyncio.Event()
        events = self._watchers.setdefault(request_id, set())
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._watchers[request_id]

    def fail_all(self, reason: str) -> None:
        """Fail every waiting submission and wake every watcher, as replies may have been lost."""
        for submission in self.waiting.values():
            submission.finish(Unavailable(reason))
        self.wake_watchers()

    def wake_watchers(self) -> None:
        for events in self._watchers.values():
            for event in events:
                event.set()


def _size(outcome: Outcome, block: Block) -> int:
    """Return one request's share of an outcome's bytes."""
    size = sum([len(tensor.data) for tensor in outcome.tensors])
    return size * len(block) // max(len(outcome.indexes), 1)
