"""Ends a waiting request when its deadline passes or its caller hangs up."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from batchline.core.errors import BatchlineError, Cancelled
from batchline.store.queue.producer import Producer
from batchline.store.queue.submissions import Submission
from batchline.store.results.stored_requests import OVERDUE

# Returns None when the caller has hung up. Coalesced requests have several callers: it then returns
# each time that one hangs up, with the positions of all who have, and None for the last.
DisconnectWaiter = Callable[[], Awaitable[list[int] | None]]

_HUNG_UP = Cancelled("the caller hung up")
# Most requests are answered sooner, and so never pay for a task that watches their caller.
_LINGER_SECONDS = 0.05
# A request with a shorter deadline cannot wait that long to be watched.
_WATCH_AT_ONCE_MS = 200


class DeadlineWatcher:
    """Watches waiting submissions, and fails their open items at the deadline or on a hang-up.

    Watching takes a task for each submission, so it begins only for those that are still open after
    50 to 100 ms. Until then one timer serves them all.
    """

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._loop = asyncio.get_running_loop()
        # Every `_LINGER_SECONDS` the newer requests become older, and the older ones get a task.
        self._newer: dict[Submission, DisconnectWaiter | None] = {}
        self._older: dict[Submission, DisconnectWaiter | None] = {}
        self._tasks: dict[Submission, asyncio.Task[None]] = {}
        self._ageing: asyncio.TimerHandle | None = None

    def add(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        """Watch a submission until `remove` is called for it."""
        # A deadline this near would be missed by waiting.
        if submission.timeout_ms < _WATCH_AT_ONCE_MS:
            self._start(submission, disconnected)
            return
        if self._ageing is None:
            self._ageing = self._loop.call_later(_LINGER_SECONDS, self._age)
        self._newer[submission] = disconnected

    def remove(self, submission: Submission) -> None:
        if submission in self._newer:
            del self._newer[submission]
            return
        self._older.pop(submission, None)
        if task := self._tasks.pop(submission, None):
            task.cancel()

    def _age(self) -> None:
        for submission, disconnected in self._older.items():
            self._start(submission, disconnected)
        self._older, self._newer = self._newer, {}
        self._ageing = self._loop.call_later(_LINGER_SECONDS, self._age) if self._older else None

    def _start(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        self._tasks[submission] = self._loop.create_task(self._watch(submission, disconnected))

    async def _watch(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        error: BatchlineError = OVERDUE
        with suppress(TimeoutError):
            async with asyncio.timeout(submission.deadline - time.monotonic()):
                while left := await (
                    disconnected() if disconnected else self._loop.create_future()
                ):
                    self._producer.abandon(submission, submission.leave(left, _HUNG_UP))
            error = _HUNG_UP
        submission.close(error)
