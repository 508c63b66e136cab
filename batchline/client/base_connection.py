"""Decides which calls to a server are retried, and which exception a failure becomes."""

import random
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from typing import Any, TypeVar

import httpx
import msgspec

from batchline.core.errors import (
    BatchlineError,
    RateLimited,
    RetryLater,
    TooLarge,
    Unavailable,
    error_from_code,
)

T = TypeVar("T")
# Starts a coroutine concurrently, and returns a function that waits for its result.
Start = Callable[[Coroutine[Any, Any, T]], Callable[[], Awaitable[T]]]

CONNECT_SECONDS = 10
# A server that asks for a longer pause gets its error raised, for the caller to decide.
_LONGEST_PAUSE_SECONDS = 60
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout)
# The errors that these statuses stand for when a proxy in front of the server sends them.
_PROXY_ERRORS = {413: TooLarge, 429: RateLimited} | dict.fromkeys((502, 503, 504), Unavailable)


class _ErrorFields(msgspec.Struct):
    code: str
    message: str


class _ErrorReply(msgspec.Struct):
    error: _ErrorFields


class BaseConnection(ABC):
    """A connection to one server with one API key, which retries calls and raises their errors.

    A subclass supplies only the input and output, blocking or with asyncio.
    """

    def __init__(self, url: str, key: str, retries: int = 2, timeout: float | None = 60) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise BatchlineError("expected an address such as http://host:8000", "BATCHLINE_URL")
        if not (key and key.isascii() and key.isprintable()):
            raise BatchlineError("expected one of that server's API keys", "BATCHLINE_API_KEY")
        self.url = address.copy_with(userinfo=b"")
        self.retries = retries
        self._key = key
        self._options: dict[str, Any] = {
            "base_url": self.url,
            "headers": {"Authorization": f"Bearer {key}"},
            "timeout": httpx.Timeout(timeout, connect=CONNECT_SECONDS),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=100),
        }

    async def ask(self, method: str, path: str, **request: Any) -> Any:
        """Call `/api/v1/{path}`, and return its JSON reply."""
        return await self.exchange(method, path, read_json, **request)

    async def exchange(
        self,
        method: str,
        path: str,
        read: Callable[[httpx.Response], T],
        *,
        repeatable: bool = False,
        **request: Any,
    ) -> T:
        """Call `/api/v1/{path}`, and return what `read` makes of the reply.

        `request` goes to httpx. A GET or a `repeatable` call is retried after a temporary failure.
        Any other call is retried only if it surely had no effect.
        """
        failures = 0
        while True:
            try:
                with self._network_errors():
                    return read(await self._send(method, f"api/v1/{path}", False, request))
            except RetryLater as error:
                unspent = not isinstance(request.get("content"), Iterator)
                refused = isinstance(error, RateLimited) and unspent
                unsent = isinstance(error.__cause__, _NEVER_SENT)
                if not (repeatable or method == "GET" or refused or unsent):
                    raise
                await self.back_off(error, failures)
                failures += 1

    async def chunks(self, method: str, path: str, **request: Any) -> AsyncGenerator[bytes, None]:
        """Yield a reply's body as it arrives. The call is not retried."""
        with self._network_errors():
            reply = await self._send(method, f"api/v1/{path}", True, request)
            async with aclosing(self._body(reply)) as body:
                if not reply.is_success:
                    raise error_of(reply, b"".join([chunk async for chunk in body]))
                async for chunk in body:
                    yield chunk

    async def back_off(self, error: RetryLater, failures: int) -> None:
        """Wait for the next attempt, or raise `error` if there should be none."""
        # After a silence as long as the timeout, the server is likely still at work on the call.
        silent = isinstance(error.__cause__, httpx.ReadTimeout)
        if failures >= self.retries or silent or error.retry_after > _LONGEST_PAUSE_SECONDS:
            raise error
        pause = max(error.retry_after, min(0.25 * 2**failures, 15))
        await self.sleep(pause * random.uniform(1, 1.25))

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            message = f"no answer from {self.url}: {cause}; check the address, and that it runs"
            raise Unavailable(message, retry_after=0) from error

    @abstractmethod
    async def _send(
        self, method: str, path: str, stream: bool, request: dict[str, Any]
    ) -> httpx.Response: ...

    @abstractmethod
    def _body(self, reply: httpx.Response) -> AsyncGenerator[bytes, None]:
        """Yield a streamed reply's chunks, and close the reply afterwards."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run blocking work without holding up an event loop."""

    @abstractmethod
    def together(self, most: int) -> AbstractContextManager[Start[Any]]:
        """Return a context that runs up to `most` coroutines concurrently.

        Leaving it abandons those that have not been awaited.
        """

    @abstractmethod
    async def close(self) -> None: ...


def read_json(reply: httpx.Response) -> Any:
    """Return a successful reply's JSON, or None for a 204. Raise the error of any other reply."""
    if reply.status_code == 204:
        return None
    try:
        if reply.is_success:
            return msgspec.json.decode(reply.content)
    except (msgspec.DecodeError, UnicodeError):
        pass
    raise error_of(reply, reply.content)


def error_of(reply: httpx.Response, content: bytes) -> BatchlineError:
    """Return the exception that a failed reply stands for, even if a proxy sent it."""
    error = read_error(content)
    if error is None:
        status = f"{reply.status_code} {reply.reason_phrase}"
        target = f" to {reply.headers['location']}" if reply.has_redirect_location else ""
        message = f"{reply.url} answered {status}{target}, which is not a batchline reply"
        error = _PROXY_ERRORS.get(reply.status_code, BatchlineError)(message)
    if isinstance(error, RetryLater):
        asked = reply.headers.get("Retry-After", "")
        error.retry_after = int(asked) if asked.isdecimal() else 0
    return error


def read_error(content: bytes) -> BatchlineError | None:
    """Return the error in a batchline error body, or None if `content` is not one."""
    try:
        problem = msgspec.json.decode(content, type=_ErrorReply).error
    except (msgspec.DecodeError, UnicodeError):
        return None
    return error_from_code(problem.code, problem.message)
