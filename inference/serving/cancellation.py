"""Closing a waiting request's open items when its deadline passes or its caller hangs up."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from batchline.core.errors import BatchlineError, Cancelled
from batchline.store.queue.producer import Producer
from batchline.store.queue.submissions import Submission
from batchline.store.results.stored_requests import OVERDUE

# Returns when the caller has hung up. For several callers it returns as each does, with the
# indexes of all whose callers have gone, and with None after the last.
DisconnectWaiter = Callable[[], Awaitable[list[int] | None]]

HUNG_UP = Cancelled("the caller hung up")
# Most requests are answered sooner, and so never pay for a task that watches their caller.
LINGER_SECONDS = 0.05


class DeadlineWatcher:
    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self._loop = asyncio.get_running_loop()
        # A request moves from one to the next, every `LINGER_SECONDS`.
        self._newer: dict[Submission, DisconnectWaiter | None] = {}
        self._older: dict[Submission, DisconnectWaiter | None] = {}
        self._tasks: dict[Submission, asyncio.Task[None]] = {}
        self._ageing: asyncio.TimerHandle | None = None

    def add(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        if submission.timeout_ms < 4000 * LINGER_SECONDS:
            self._start(submission, disconnected)
            return
        if self._ageing is None:
            self._ageing = self._loop.call_later(LINGER_SECONDS, self._age)
        self._newer[submission] = disconnected

    def remove(self, submission: Submission) -> None:
        self._newer.pop(submission, None)
        self._older.pop(submission, None)
        if task := self._tasks.pop(submission, None):
            task.cancel()

    def _age(self) -> None:
        for submission, disconnected in self._older.items():
            self._start(submission, disconnected)
        self._older, self._newer = self._newer, {}
        self._ageing = self._loop.call_later(LINGER_SECONDS, self._age) if self._older else None

    def _start(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        self._tasks[submission] = self._loop.create_task(self._watch(submission, disconnected))

    async def _watch(self, submission: Submission, disconnected: DisconnectWaiter | None) -> None:
        error: BatchlineError = OVERDUE
        with suppress(TimeoutError):
            async with asyncio.timeout(submission.deadline - time.monotonic()):
                while left := await (
                    disconnected() if disconnected else self._loop.create_future()
                ):
                    self._producer.abandon(submission, left)
                    submission.close(left, HUNG_UP)
            error = HUNG_UP
        if not submission.done.done():
            submission.results.errors.update(dict.fromkeys(submission.open, error))
            submission.finish()
