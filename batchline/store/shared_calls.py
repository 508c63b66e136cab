"""Lets callers that arrive together share one call, whose cost hardly grows with their number."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")


class SharedCalls(Generic[Q, A]):
    """Makes one call at a time. The callers that arrive during one share the next.

    `call` takes up to `most` questions, and returns an answer to each, in their order. What it
    raises, each of their callers gets. Nobody waits for company, so a lone caller is not delayed.
    """

    def __init__(self, call: Callable[[list[Q]], Awaitable[Sequence[A]]], most: int = 2**16):
        self._call = call
        self._most = most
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
            while count := min(len(self._waiting), self._most):
                await self._answer([self._waiting.popleft() for _ in range(count)])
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
