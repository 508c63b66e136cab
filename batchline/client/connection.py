"""Implements the two kinds of connection to a server: blocking, and for asyncio."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

import httpx

from batchline.client.base_connection import CONNECT_SECONDS, BaseConnection, Start
from batchline.client.blocking import finish

T = TypeVar("T")


def named_in_environment() -> tuple[str, str]:
    """Return BATCHLINE_URL and BATCHLINE_API_KEY. Either may be empty."""
    url, key = (os.environ.get(name, "").strip() for name in ("BATCHLINE_URL", "BATCHLINE_API_KEY"))
    return url, key


class Connection(BaseConnection):
    """A connection that blocks. Its coroutines never suspend, so they need no event loop."""

    def __init__(self, url: str, key: str, retries: int = 2, timeout: float | None = 60) -> None:
        super().__init__(url, key, retries, timeout)
        self._http = httpx.Client(**self._options)

    @classmethod
    def from_environment(cls) -> "Connection | None":
        """Connect with BATCHLINE_URL and BATCHLINE_API_KEY. Return None if the URL is not set."""
        url, key = named_in_environment()
        return cls(url, key) if url else None

    @property
    def blocking(self) -> "Connection":
        """Return this connection, which already blocks."""
        return self

    def call(self, method: str, path: str, *, no_timeout: bool = False, **request: Any) -> Any:
        """Call `/api/v1/{path}`, and return its JSON reply. `request` goes to httpx.

        With `no_timeout`, wait for as long as the server works on the call.
        """
        if no_timeout:
            request["timeout"] = httpx.Timeout(None, connect=CONNECT_SECONDS)
        return finish(self.ask(method, path, **request))

    async def _send(
        self, method: str, path: str, stream: bool, request: dict[str, Any]
    ) -> httpx.Response:
        return self._http.send(self._http.build_request(method, path, **request), stream=stream)

    async def _body(self, reply: httpx.Response) -> AsyncGenerator[bytes, None]:
        with closing(reply):
            for chunk in reply.iter_bytes():
                yield chunk

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def in_thread(self, work: Callable[[], T]) -> T:
        return work()

    @contextmanager
    def together(self, most: int) -> Iterator[Start[Any]]:
        threads = ThreadPoolExecutor(most, "batchline")

        def start(coroutine: Coroutine[Any, Any, T]) -> Callable[[], Awaitable[T]]:
            return partial(self.in_thread, threads.submit(finish, coroutine).result)

        try:
            yield start
        finally:
            threads.shutdown(wait=False)

    async def close(self) -> None:
        self._http.close()


class AsyncConnection(BaseConnection):
    """A connection for asyncio."""

    def __init__(self, url: str, key: str, retries: int, timeout: float | None) -> None:
        super().__init__(url, key, retries, timeout)
        self._http = httpx.AsyncClient(**self._options)

    @cached_property
    def blocking(self) -> Connection:
        """Return a blocking connection to the same server, for management calls in a thread."""
        return Connection(str(self.url), self._key, self.retries)

    async def _send(
        self, method: str, path: str, stream: bool, request: dict[str, Any]
    ) -> httpx.Response:
        built = self._http.build_request(method, path, **request)
        return await self._http.send(built, stream=stream)

    async def _body(self, reply: httpx.Response) -> AsyncGenerator[bytes, None]:
        try:
            async for chunk in reply.aiter_bytes():
                yield chunk
        finally:
            await reply.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    @contextmanager
    def together(self, most: int) -> Iterator[Start[Any]]:
        unclaimed: set[asyncio.Task[Any]] = set()

        def start(coroutine: Coroutine[Any, Any, T]) -> Callable[[], Awaitable[T]]:
            unclaimed.add(task := asyncio.create_task(coroutine))
            return partial(claim, task)

        def claim(task: asyncio.Task[T]) -> asyncio.Task[T]:
            unclaimed.remove(task)
            return task

        try:
            yield start
        finally:
            for task in unclaimed:
                task.cancel()

    async def close(self) -> None:
        await self._http.aclose()
        if "blocking" in vars(self):
            await self.blocking.close()
