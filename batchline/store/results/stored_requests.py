"""Waits for stored requests, reads their results and cancels them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec
import redis.asyncio

from batchline.core.data.items import Block, Items
from batchline.core.errors import BatchlineError, Cancelled, Conflict, DeadlineExceeded, NotFound
from batchline.core.system.reservations import reserved
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.replies import ReplyListener
from batchline.store.scripts import REQUEST, TAKE_FOR_LOG
from batchline.store.shared_calls import SharedCalls

# A watcher's registration is not written to disk, so Redis may lose it.
_REWATCH_SECONDS = 5
# The most requests in one call, which holds up all others.
_MOST_LOOKS = 256

OVERDUE = DeadlineExceeded(
    "no result by the request's deadline; "
    "raise timeout_ms, or see in `batchline status` that a worker runs"
)
REUSED_KEY = Conflict("this Idempotency-Key was used with another request")
CLOSED: dict[bytes, BatchlineError] = {
    b"!cancelled": Cancelled("the request was cancelled"),
    b"!deadline_exceeded": OVERDUE,
    b"!too_large": messages.TOO_LARGE,
}


class StoredHeader(msgspec.Struct):
    """The part of a stored request that a reply needs beside the results."""

    model: str
    version: int
    item_ids: list[str]
    format: int = messages.FORMAT
    # A pipeline's: the version that each step was fixed to.
    steps: dict[str, str] = {}
    # The inputs that the prediction log leaves out.
    log_excludes: tuple[str, ...] = ()


class Look(NamedTuple):
    """What `request.lua` is asked about one request. `watcher` is a web process's address."""

    id: str
    owner: str
    watcher: str | Literal[False] = False
    cancel: bool = False


class _Seen(NamedTuple):
    """What `request.lua` reports of one request."""

    open_items: int
    left_ms: int
    size: int
    values: list[bytes | None] | None


class StoredRequests:
    """Gives a web process access to stored requests, whichever process queued them.

    Callers that arrive together share their calls to Redis.
    """

    def __init__(self, client: redis.asyncio.Redis, listener: ReplyListener) -> None:
        self._client = client
        self._listener = listener
        self._stopping = False
        self._looks = SharedCalls(partial(REQUEST.run_async, client), _MOST_LOOKS, gathers=True)
        self._finds: SharedCalls[str, Any] = SharedCalls(client.mget)

    async def wait(
        self,
        request_id: str,
        owner: str,
        seconds: float = 0,
        gone: Callable[[], Awaitable[object]] | None = None,
    ) -> tuple[StoredHeader, Items]:
        """Wait up to `seconds` for the request to end. Return its header and its results so far.

        An overdue request is closed. The wait is cut short when `gone` returns, and by
        `stop_waiting`. Raises NotFound unless `owner` has such a request.
        """
        until = time.monotonic() + seconds
        with self._listener.watching(request_id) as ended, ExitStack() as cleanup:
            hung_up = asyncio.ensure_future(gone() if gone and seconds else asyncio.Future())
            hung_up.add_done_callback(lambda _: ended.set())
            cleanup.callback(hung_up.cancel)
            while True:
                patience = 0 if self._stopping or hung_up.done() else until - time.monotonic()
                watcher = patience > 0 and self._listener.address
                seen = await self._look(Look(request_id, owner, watcher))
                if not seen.open_items or not watcher:
                    return await self._read(request_id, seen)
                seconds = min(patience, seen.left_ms / 1000, _REWATCH_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await ended.wait()
                ended.clear()

    def stop_waiting(self) -> None:
        """Make every long poll answer now, because the process is stopping."""
        self._stopping = True
        self._listener.wake_watchers()

    async def find(self, idempotency: str) -> list[str]:
        """Return the id and the digest of the request with this idempotency key, or []."""
        found: bytes | None = await self._finds.ask(keys.idempotency(idempotency))
        return (found or b"").decode().split()

    async def cancel(self, request_id: str, owner: str) -> tuple[StoredHeader, Items]:
        """End the request's open items as cancelled, and return what `wait` does."""
        return await self._read(request_id, await self._look(Look(request_id, owner, cancel=True)))

    async def _look(self, look: Look) -> _Seen:
        # What Redis cannot parse would fail the looks of other callers too.
        if not (look.id.isascii() and look.id.isalnum()):
            raise _unknown()
        if (found := await self._looks.ask(look)) is None:
            raise _unknown()
        return _Seen(*found)

    async def _read(self, request_id: str, seen: _Seen) -> tuple[StoredHeader, Items]:
        reserved().expect(seen.size)
        fields: Any
        if seen.values:
            header, *results = seen.values
            fields = {b"%d" % index: result for index, result in enumerate(results) if result}
            fields[b"header"] = header
        elif not (fields := await self._client.hgetall(keys.request(request_id))):
            raise _unknown()
        return decode_request(fields)


def take_for_log(
    client: redis.Redis, request_id: str, indexes: list[int]
) -> tuple[StoredHeader, Items] | Literal["open", "taken", "expired"]:
    """Return the header and these items' results, if they all have one. Only one call gets them."""
    found = TAKE_FOR_LOG.run(client, {"id": request_id, "indexes": indexes})
    if not isinstance(found, list):
        return "expired" if found is None else "open" if found == b"open" else "taken"
    names = [b"header", *(b"%d" % index for index in indexes)]
    return decode_request(dict(zip(names, found, strict=True)))


def decode_request(fields: dict[bytes, bytes]) -> tuple[StoredHeader, Items]:
    """Return the header and the results that a stored request's Redis hash holds."""
    header = msgspec.msgpack.decode(fields[b"header"], type=StoredHeader)
    results = Items(len(header.item_ids))
    for field, value in fields.items():
        if not field.isdigit():
            continue
        if value in CLOSED:
            results.errors[int(field)] = CLOSED[value]
            continue
        (outcome,) = messages.decode_outcomes(value).outcomes
        if error := outcome.failure():
            results.errors[int(field)] = error
        else:
            results.blocks.append(Block(outcome.indexes, messages.unpack(outcome.tensors)))
    return header, results


def _unknown() -> NotFound:
    return NotFound("this key has no such request; its results may have expired")
