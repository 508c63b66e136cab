"""Lets callers that arrive together share one call, whose cost hardly grows with their number."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence, Sized
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")

_GATHER_SECONDS = 0.05
# A pass of the event loop that is shorter than this had nothing to do.
_IDLE_PASS_SECONDS = 0.0001
# For each caller of the last call: a small part of the time that the process spends on one.
_PAUSE_SECONDS = 0.0001
_TIMER_SECONDS = 0.001


async def gather_callers(waiting: Sized, last: int) -> None:
    """Let more callers join those `waiting`, for up to 50 ms, if the `last` call had several.

    That lasts while the event loop has other work, so the process loses no time by it. After a
    call of ten or more it also outlasts short pauses, as long as each brings a new caller.
    """
    now = time.monotonic()
    end, pause = now + _GATHER_SECONDS, last * _PAUSE_SECONDS
    while last > 1 and now < end:
        await asyncio.sleep(0)
        if time.monotonic() - now < _IDLE_PASS_SECONDS:
            before = len(waiting)
            if pause >= _TIMER_SECONDS:
                await asyncio.sleep(min(pause, end - now))
            if len(waiting) == before:
                return
        now = time.monotonic()


class SharedCalls(Generic[Q, A]):
    """Makes one call at a time. The callers that arrive during one share the next.

    `call` takes up to `most` questions, and returns an answer to each, in their order. What it
    raises, each of their callers gets. If it `gathers`, callers that can bear it wait for company
    under load. A lone caller never does.
    """

    def __init__(
        self,
        call: Callable[[list[Q]], Awaitable[Sequence[A]]],
        most: int = 2**16,
        gathers: bool = False,
    ) -> None:
        self._call = call
        self._most = most
        self._gathers = gathers
        self._last = 0
        self._waiting: deque[tuple[Q, asyncio.Future[A]]] = deque()
        self._running: asyncio.Task[None] | None = None

    async def ask(self, question: Q) -> A:
        """Return the answer from a call that began after this one."""
        answer: asyncio.Future[A] = asyncio.Future()
        self._waiting.append((question, answer))
        if self._running is None:
            self._running = asyncio.create_task(self._run())
        return await answer

    async def _run(self) -> None:
        try:
            while self._waiting:
                if self._gathers and len(self._waiting) < self._most:
                    await gather_callers(self._waiting, self._last)
                self._last = min(len(self._waiting), self._most)
                await self._answer([self._waiting.popleft() for _ in range(self._last)])
        finally:
            self._running = None

    async def _answer(self, asked: list[tuple[Q, asyncio.Future[A]]]) -> None:
        try:
            answers = await self._call([question for question, _ in asked])
            for (_, waiter), answer in zip(asked, answers, strict=True):
                if not waiter.done():
                    waiter.set_result(answer)
        except Exception as error:
            for _, waiter in asked:
                if not waiter.done():
                    waiter.set_exception(error)
