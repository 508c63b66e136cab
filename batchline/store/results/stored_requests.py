"""Waits for stored requests, reads their results and cancels them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Literal

import msgspec
import redis.asyncio

from batchline.core.data.items import Block, Items
from batchline.core.errors import BatchlineError, Cancelled, Conflict, DeadlineExceeded, NotFound
from batchline.core.system.reservations import reserved
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.replies import ReplyListener
from batchline.store.scripts import REQUEST, TAKE_FOR_LOG

# A watcher's registration lasts 10 s in Redis.
_REWATCH_SECONDS = 5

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


class StoredRequests:
    """Gives a web process access to stored requests, whichever process queued them."""

    def __init__(self, client: redis.asyncio.Redis, listener: ReplyListener) -> None:
        self._client = client
        self._listener = listener
        self._stopping = False

    async def wait(
        self,
        request_id: str,
        owner: str,
        seconds: float = 0,
        gone: Callable[[], Awaitable[object]] | None = None,
    ) -> bool:
        """Wait up to `seconds`, and return whether the request has ended.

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
                open_items, left_ms = await self._look(request_id, owner, watcher=watcher)
                if not open_items or not watcher:
                    return not open_items
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(patience, left_ms / 1000, _REWATCH_SECONDS)):
                        await ended.wait()
                ended.clear()

    def stop_waiting(self) -> None:
        """Make every long poll answer now, because the process is stopping."""
        self._stopping = True
        self._listener.wake_watchers()

    async def find(self, idempotency: str) -> list[str]:
        """Return the id and the digest of the request with this idempotency key, or []."""
        found: bytes | None = await self._client.get(keys.idempotency(idempotency))  # type: ignore[assignment]
        return (found or b"").decode().split()

    async def cancel(self, request_id: str, owner: str) -> None:
        """End the request's open items as cancelled. Results that it has already stay."""
        await self._look(request_id, owner, cancel=True)

    async def read(self, request_id: str) -> tuple[StoredHeader, Items]:
        """Return the header and the results so far.

        Call `wait` or `cancel` first: they check the owner and reserve memory, and this does not.
        """
        fields: dict[bytes, bytes] = await self._client.hgetall(keys.request(request_id))  # type: ignore[assignment]
        if not fields:
            raise _unknown()
        return decode_request(fields)

    async def _look(self, request_id: str, owner: str, **options: object) -> tuple[int, int]:
        if not request_id.isalnum():
            raise _unknown()
        found = await REQUEST.run_async(self._client, {"id": request_id, "owner": owner, **options})
        if found is None:
            raise _unknown()
        open_items, left_ms, size = found
        reserved().expect(size)
        return open_items, left_ms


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
