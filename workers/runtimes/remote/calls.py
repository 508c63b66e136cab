"""Calls another server: only where allowed, within a time limit, and with bounded retries."""

import math
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import httpx
import msgspec

from batchline.core.config.remote_options import RemoteOptions
from batchline.core.errors import Forbidden, ModelError
from workers.runtimes.remote.access import admit, reply_limits

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.1
_PASSING_STATUSES = frozenset({429, 502, 503, 504})
_SHARE_OF_RUN = 0.9
_batch_deadline = ContextVar("batch_deadline", default=math.inf)


class Refused(ModelError):
    """An error that the remote server answered with. The call is not retried."""


class Down(ModelError):
    """An error that means the server cannot take any call now. The call may be retried."""


class TimedOut(ModelError):
    """An error for a call that the server did not answer within `timeout_ms`."""


@contextmanager
def within_run_timeout(run_timeout_ms: int) -> Iterator[None]:
    """End the calls for one batch in time, so that a slow server is not taken for a hung model."""
    token = _batch_deadline.set(time.monotonic() + run_timeout_ms / 1000 * _SHARE_OF_RUN)
    try:
        yield
    finally:
        _batch_deadline.reset(token)


def with_retries(call: Callable[[float], T], options: RemoteOptions) -> T:
    """Call `call` with the seconds that are left, and retry it only while it raises Down."""
    deadline = min(time.monotonic() + options.timeout_ms / 1000, _batch_deadline.get())
    attempt = 0
    while True:
        try:
            return call(max(deadline - time.monotonic(), 0.001))
        except Down:
            pause = _FIRST_PAUSE_SECONDS * 2**attempt
            if attempt == options.retries or time.monotonic() + pause >= deadline:
                raise
        time.sleep(pause)
        attempt += 1


def timed_out(options: RemoteOptions) -> TimedOut:
    # gRPC's own clock may end a call a little early.
    if time.monotonic() > _batch_deadline.get() - 0.01:
        return TimedOut("the remote server gave no answer within the batch's run_timeout_ms")
    return TimedOut(f"the remote server gave no answer in {options.timeout_ms} ms (timeout_ms)")


class RemoteReply(NamedTuple):
    """The body and headers of a reply with the status 200."""

    body: bytes
    headers: Mapping[str, str]


class Http:
    """An HTTP client for a remote model. Callers read its errors, so they name no address."""

    def __init__(self, options: RemoteOptions) -> None:
        self._options = options
        # A proxy from the environment would be an address that nobody allowed.
        self._client = httpx.Client(
            trust_env=False,
            follow_redirects=False,
            verify=ssl.create_default_context(),
            headers={"accept-encoding": "identity"},
        )

    def __del__(self) -> None:
        self._client.close()

    def call(
        self, url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> RemoteReply:
        """Send a GET, or with `body` a POST. Raise ModelError unless the status is 200."""
        sent = {"content-type": "application/json"} if body else {}
        sent |= {**(headers or {}), **admit(url)}
        return with_retries(lambda seconds: self._once(url, body, sent, seconds), self._options)

    def look(self, url: str, kind: type[T]) -> T | None:
        """Fetch JSON that only some servers publish. Return None if missing or not allowed."""
        with suppress(Forbidden, Refused, msgspec.DecodeError):
            return msgspec.json.decode(self.call(url).body, type=kind)
        return None

    def _once(
        self, url: str, body: bytes | None, headers: dict[str, str], seconds: float
    ) -> RemoteReply:
        deadline = time.monotonic() + seconds
        method = "GET" if body is None else "POST"
        chunks, size = [], 0
        try:
            with self._client.stream(
                method, url, content=body, headers=headers, timeout=seconds
            ) as response:
                for chunk in response.iter_raw():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > (limit := reply_limits().max_body_bytes):
                        raise ModelError(f"the remote reply is over {limit} bytes")
                    if time.monotonic() > deadline:
                        raise timed_out(self._options)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise timed_out(self._options) from None
        except httpx.TransportError as error:
            raise Down(f"the remote server cannot be reached: {type(error).__name__}") from error
        content, status = b"".join(chunks), response.status_code
        if status == 200:
            return RemoteReply(content, response.headers)
        said = "a redirect, which is not followed" if 300 <= status < 400 else _reason(content)
        kind = Down if status in _PASSING_STATUSES else Refused
        raise kind(f"the remote server answered {status}: {said}")


def _reason(content: bytes) -> str:
    text = content[:2000].decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        text = str(msgspec.json.decode(content[: 2**16])["error"])
    return text[:500].strip() or "no reason given"
