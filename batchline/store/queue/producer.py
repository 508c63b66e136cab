"""Enqueues a web process's submissions. Those of one pass of the event loop go in one call."""

import asyncio
import logging
import math
from collections.abc import Coroutine, Sequence
from typing import Any

import redis.asyncio

from batchline.core.errors import BatchlineError, Overloaded, RateLimited, Unavailable
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.pipelined import AsyncPipelinedConnection
from batchline.store.queue.merging import SubmissionGroup, merge
from batchline.store.queue.submissions import Submission
from batchline.store.results.stored_requests import REUSED_KEY
from batchline.store.scripts import ABANDON, ENQUEUE, Command
from batchline.store.shared_calls import gather_callers

logger = logging.getLogger(__name__)

_BLOB_GRACE_MS = 60_000
_LARGE_BYTES = 2**18
_FLUSH_BYTES = 16 * 2**20
_REASONS = {
    "memory": "Redis is near its memory limit",
    "full": "the queue of {version} is full",
    "share": "this key has its full share of the queue of {version}",
    "late": "the queue of {version} is about {wait} ms long, too long for this request's deadline",
}


class StaleEpoch(Exception):
    """The registry changed after the submission's version and key were looked up."""

    def __init__(self, epoch: str) -> None:
        self.epoch = epoch


class Producer:
    """Sends submissions to `enqueue.lua`, and ends those that it refuses with an error.

    Large submissions have a connection of their own, so that no small one waits behind them.

    Under load, stored requests first gather, since Redis spends less on each of a larger group.
    """

    def __init__(self, client: redis.asyncio.Redis, reply_address: str) -> None:
        self._senders = (
            _ProducerConnection(client, reply_address),
            _ProducerConnection(client, reply_address),
        )
        self._stored: list[Submission] = []
        self._has_stored = asyncio.Event()

    def send(self, submission: Submission) -> None:
        """Enqueue the submission in the background. A refusal arrives through its `done`."""
        large = submission.size > _LARGE_BYTES
        if large or not submission.record:
            self._senders[large].send(submission)
        else:
            self._stored.append(submission)
            self._has_stored.set()

    def abandon(self, submission: Submission, only: Sequence[str] = ()) -> None:
        """Cancel a submission's items that have not started, or `only` these requests'."""
        requests = only or submission.ids or [submission.id]
        # Redis counts the requests that leave an entry, so it must hear of each once.
        requests = [id for id in requests if id not in submission.abandoned]
        submission.abandoned = [*submission.abandoned, *requests]
        self._senders[submission.size > _LARGE_BYTES].abandon(submission, requests)

    def note_memory(self, short: bool) -> None:
        """Record whether Redis is near its memory limit, in which case new work is refused."""
        for sender in self._senders:
            sender.short_of_memory = short

    def reconnect(self) -> None:
        """Replace the connections before their next use, since Redis has been away."""
        for sender in self._senders:
            sender.reconnect = True

    def jobs(self) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that must run in the background for anything to be sent."""
        return [self._gather(), *(sender.run() for sender in self._senders)]

    async def _gather(self) -> None:
        last = 0
        while True:
            await self._has_stored.wait()
            await gather_callers(self._stored, last)
            self._has_stored.clear()
            last = len(self._stored)
            self._senders[False].send(*self._stored)
            self._stored.clear()


class _ProducerConnection:
    """Sends the submissions that gather for one connection, many in each call."""

    def __init__(self, client: redis.asyncio.Redis, reply_address: str) -> None:
        self.short_of_memory = self.reconnect = False
        self._connection = AsyncPipelinedConnection(client, [ENQUEUE, ABANDON])
        self._reply_address = reply_address
        self._pending: list[Submission] = []
        self._abandoned: list[tuple[str, list[str], str]] = []
        self._work = asyncio.Event()

    def send(self, *submissions: Submission) -> None:
        if not self._pending:
            self._work.set()
        self._pending += submissions

    def abandon(self, submission: Submission, requests: Sequence[str]) -> None:
        # Its entries' ids may not have arrived yet. They join this list before it is read.
        self._abandoned += [(submission.queue, submission.entry_ids, id) for id in requests]
        self._work.set()

    async def run(self) -> None:
        try:
            while True:
                await self._work.wait()
                self._work.clear()
                pending = self._take()
                try:
                    await self._flush(pending)
                except Exception as error:
                    known = isinstance(error, REDIS_ERRORS)
                    if not known:
                        logger.exception("could not enqueue")
                    for submission in pending:
                        if not submission.entry_ids:
                            submission.finish(unavailable(error) if known else error)
        finally:
            await self._connection.close()

    def _take(self) -> list[Submission]:
        """Take the waiting submissions, up to a size that Redis accepts well within a timeout."""
        taken, self._pending, size = self._pending, [], 0
        for count, submission in enumerate(taken):
            size += submission.size
            if count and size > _FLUSH_BYTES:
                taken, self._pending = taken[:count], taken[count:]
                self._work.set()
                break
        return taken

    async def _flush(self, pending: Sequence[Submission]) -> None:
        if self.reconnect:
            self.reconnect = False
            await self._connection.close()
        if self._abandoned:
            abandoned, self._abandoned = self._abandoned, []
            entries = [(queue, id, request) for queue, ids, request in abandoned for id in ids]
            if entries:
                await self._connection.exchange(ABANDON.command(entries))
        refused = await self._offer(merge([each for each in pending if not each.done.done()]))
        # A group that was refused as a whole may still have submissions that fit.
        if refused:
            await self._offer([SubmissionGroup([submission]) for submission in refused])

    async def _offer(self, groups: Sequence[SubmissionGroup]) -> list[Submission]:
        """Try to enqueue the groups, and tell each submission the verdict.

        Return the submissions of groups that were refused as a whole, but might fit one by one.
        """
        if not groups:
            return []
        commands: list[Command] = [
            (b"SET", key, data, b"PX", submission.timeout_ms + _BLOB_GRACE_MS)
            for group in groups
            for submission in group.submissions[:1]
            for key, data in submission.blobs.items()
            if not submission.shared_blobs
            and (submission.ignores_memory_limit or not self.short_of_memory)
        ]
        values: list[bytes] = []
        args = {
            "groups": [group.arguments(values, self._reply_address) for group in groups],
            "short_of_memory": self.short_of_memory,
        }
        *_, verdicts = await self._connection.exchange(*commands, ENQUEUE.command(args, values))
        undecided: list[Submission] = []
        for group, (verdict, detail) in zip(groups, verdicts, strict=True):
            if verdict == b"queued":
                group.queued(detail.decode().split())
                if group.submissions[0].record:
                    for submission in group.submissions:
                        submission.finish()
            elif len(group.submissions) > 1 and verdict not in (b"stale", b"memory"):
                undecided += group.submissions
            else:
                for submission in group.submissions:
                    submission.finish(_refusal(submission, verdict.decode(), detail.decode()))
        return undecided


def _refusal(
    submission: Submission, verdict: str, detail: str
) -> BatchlineError | StaleEpoch | None:
    """Return the error for a verdict.

    A retry of an earlier request is no error: the submission takes that request's id.
    """
    if verdict == "stale":
        return StaleEpoch(detail)
    if verdict == "repeated" and submission.record:
        submission.id, digest = detail.split()
        same = digest == submission.record.digest
        return None if same else REUSED_KEY.bare()
    if verdict == "rate":
        return RateLimited(f"this key may make {submission.rate} requests a second")
    wait_ms = int(float(detail or 0))
    message = _REASONS[verdict].format(version=submission.version, wait=wait_ms)
    kind = Unavailable if verdict == "memory" else Overloaded
    return kind(message, retry_after=min(max(math.ceil(wait_ms / 2000), 1), 30))
