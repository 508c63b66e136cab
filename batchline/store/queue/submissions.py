"""Packs a request's checked items into entries, and gathers its results as they come back."""

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from batchline.core.data.items import Block, Items
from batchline.core.data.parameters import parameters_key
from batchline.core.errors import BatchlineError, Cancelled, TooLarge, Unavailable
from batchline.core.system.reservations import Reservation, reserved
from batchline.core.versions import Version
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.messages import Blobs, EntryPart, Outcome
from batchline.store.queue.shared_blobs import SharedBlob

# By uid and lane: how many items a worker last said that it runs in one short turn.
quick_items: dict[tuple[str, keys.Lane], int] = {}


_ids: list[str] = []
os.register_at_fork(after_in_child=_ids.clear)


def new_id() -> str:
    """Return a request id of 128 random bits. Many are made at once, to save system calls."""
    while True:
        try:
            return _ids.pop()
        except IndexError:
            _ids.extend(os.urandom(16 * 256).hex(" ", 16).split())


def entry_items(version: Version, lane: keys.Lane) -> int:
    """Return the most items for one entry: one batch or, if the model is fast, several."""
    batches = quick_items.get((version.uid, lane), 0) // version.max_items
    return max(batches, 1) * version.max_items


class BlobUnreachable(Exception):
    """A worker could not read a submission's shared-memory blobs."""


@dataclass(frozen=True, slots=True)
class StorageRecord:
    """The settings of a stored request, whose results stay in Redis for the caller to poll."""

    header: bytes
    keep_ms: int
    # Equal for a caller's retries; `digest` tells whether the body is the same too.
    idempotency: str = ""
    digest: str = ""
    callback_url: str = ""


@dataclass(slots=True, eq=False)
class Submission:
    """A request's items for one version, from their packing until their results are in.

    `done` raises if the request is refused. Otherwise it completes once a stored request is queued,
    or once every item of a waiting one has its place in `results`. `open` holds the indexes that
    have none yet. A request that is larger than its whole queue raises TooLarge at once.
    """

    id: str
    version: Version
    items: Items
    outputs: tuple[str, ...]
    timeout_ms: int
    key: str
    rate: int | None = None
    lane: keys.Lane = "live"
    # The epoch under which the version and the key were looked up, if it must still hold.
    epoch: str | None = None
    record: StorageRecord | None = None
    # How many callers' requests it holds, for the key's rate.
    requests: int = 1

    done: asyncio.Future[None] = field(init=False)
    results: Items = field(init=False)
    open: set[int] = field(init=False)
    deadline: float = field(init=False)
    parts: list[tuple[EntryPart, int]] = field(init=False)
    blobs: Blobs = field(init=False)
    # The blobs that are in shared memory, and are not sent to Redis.
    shared_blobs: dict[str, SharedBlob] = field(init=False)
    # Its inputs' size, and that of its large replies so far.
    size: int = field(init=False, default=0)
    result_bytes: int = field(init=False, default=0)
    # The memory reservation of the call that made it.
    reservation: Reservation = field(init=False, default_factory=reserved)
    sent_again: bool = field(init=False, default=False)
    entry_ids: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.done = asyncio.Future()
        self.deadline = time.monotonic() + self.timeout_ms / 1000
        self.results = Items(self.items.count, [], dict(self.items.errors))
        self.open, self.blobs, self.shared_blobs, self.entry_ids, self.parts = set(), {}, {}, [], []
        batching = self.version.config.batching
        size, most = 0, entry_items(self.version, self.lane)
        for block in self.items.blocks:
            self.open.update(block.indexes)
            count = len(block.indexes)
            for at in range(0, count, most):
                size += self._pack(block if count <= most else block.slice(at, at + most))
                if size > batching.max_queued_bytes or len(self.open) > batching.max_queued_items:
                    raise TooLarge(
                        f"the request is more than the queue of {self.version} holds: "
                        f"{batching.max_queued_items} items and {batching.max_queued_bytes} bytes"
                    )
        self.size = size
        # For the copy that a worker reads, and for results as large.
        self.reservation.expect(2 * size)

    @property
    def queue(self) -> str:
        return keys.queue_name(self.version.uid, self.lane)

    @property
    def ignores_memory_limit(self) -> bool:
        """Return whether it works off what Redis holds, and so may use the last of its memory."""
        return False

    def receive(self, outcome: Outcome) -> None:
        """Take a worker's results. The first result of an item wins."""
        if self.done.done():
            return
        error = outcome.failure()
        if isinstance(error, Cancelled) and not self.open.isdisjoint(outcome.indexes):
            skipped = Unavailable("a worker took this web process for dead, and skipped its items")
            # After a second sending, these are the first one's entries.
            if not self.sent_again:
                self.finish(BlobUnreachable() if self.shared_blobs else skipped)
            return
        if isinstance(error, Unavailable):
            self.finish(error)
            return
        block = Block(outcome.indexes, messages.unpack(outcome.tensors))
        if not self.open.issuperset(block.indexes):
            fresh = [at for at, index in enumerate(block.indexes) if index in self.open]
            tensors = {name: array[fresh] for name, array in block.tensors.items()}
            block = Block([block.indexes[at] for at in fresh], tensors)
        self.open.difference_update(block.indexes)
        if error:
            self.results.errors.update(dict.fromkeys(block.indexes, error))
        elif block.indexes:
            self.results.blocks.append(block)
        if not self.open:
            self.finish()

    def reserve_memory(self, result_bytes: int) -> bool:
        """Reserve memory for results. If there is none, fail the request and return False."""
        try:
            self.reservation.use(result_bytes)
        except BatchlineError as error:
            self.finish(error.bare())
            return False
        return True

    def close(self, indexes: Sequence[int], error: BatchlineError) -> None:
        """Give `error` as the result of those of these items that are still open."""
        self.results.errors.update(dict.fromkeys(self.open.intersection(indexes), error))
        self.open.difference_update(indexes)
        if not self.open:
            self.finish()

    def start_again(self) -> None:
        """Get ready to be sent once more, with only the parts that have open items."""
        self.done = asyncio.Future()
        self.parts = [pair for pair in self.parts if not self.open.isdisjoint(pair[0].indexes)]
        names = {tensor.blob for part, _ in self.parts for tensor in part.tensors}
        self.blobs = {name: data for name, data in self.blobs.items() if name in names}
        self.entry_ids, self.rate, self.epoch, self.sent_again = [], None, None, True

    def finish(self, error: Exception | None = None) -> None:
        """Complete `done`, with `error` if one is given. Only the first call counts."""
        if self.done.done():
            return
        if error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _pack(self, block: Block) -> int:
        """Add a part, and return its size."""
        tensors = messages.pack(block.tensors, self.blobs)
        parameters = parameters_key(block.parameters)
        size = len(parameters)
        for tensor in tensors:
            size += len(self.blobs[tensor.blob] if tensor.blob else tensor.data)
        self.parts.append(
            (EntryPart(self.id, block.indexes, tensors, parameters, self.outputs, 0), size)
        )
        return size


class _NewEntryState(msgspec.Struct, gc=False, omit_defaults=True):
    """An entry's state as it is first written to Redis. `consumer.EntryState` reads it."""

    key: str
    items: int
    bytes: int
    timeout: int
    requests: int
    blobs: str
    reply: str = ""
    stored: str = ""
    shared_blobs: dict[str, SharedBlob] = msgspec.field(default_factory=dict, name="loans")


class SubmissionGroup:
    """Packs one API key's submissions to one queue into entries that are admitted together."""

    def __init__(self, submissions: Sequence[Submission]) -> None:
        self.submissions = submissions
        # For each entry: its state, its parts, and the submissions that they come from.
        self._entries: list[tuple[_NewEntryState, list[EntryPart], list[Submission]]] = []
        self._timeout_ms = 2**53
        self._requests = self._items = self._bytes = 0
        now, key = time.monotonic(), submissions[0].key
        # A worker claims whole entries, and only small ones add up to full batches.
        size = submissions[0].version.max_items // 4
        for submission in submissions:
            timeout_ms = max(round((submission.deadline - now) * 1000), 1)
            self._timeout_ms = min(self._timeout_ms, timeout_ms)
            self._requests += submission.requests
            for part, part_bytes in submission.parts:
                count = len(part.indexes)
                if not self._entries or self._entries[-1][0].items + count > size:
                    self._entries.append((_NewEntryState(key, 0, 0, 0, 0, ""), [], []))
                entry, parts, owners = self._entries[-1]
                part.timeout_ms = timeout_ms
                parts.append(part)
                if not owners or owners[-1] is not submission:
                    owners.append(submission)
                entry.items += count
                entry.bytes += part_bytes
                entry.timeout = max(entry.timeout, timeout_ms)
                self._items += count
                self._bytes += part_bytes
                for name in submission.blobs and [t.blob for t in part.tensors if t.blob]:
                    entry.blobs += f" {name}"
                    if name in submission.shared_blobs:
                        entry.shared_blobs[name] = submission.shared_blobs[name]

    def arguments(self, values: list[bytes], reply_address: str) -> dict[str, Any]:
        """Return this group's arguments for `enqueue.lua`, and append its bytes to `values`."""
        first = self.submissions[0]
        for entry, parts, owners in self._entries:
            entry.requests = len(owners)
            entry.reply, entry.stored = ("", first.id) if first.record else (reply_address, "")
            values.append(messages.encode(messages.Entry(messages.FORMAT, parts)))
            values.append(msgspec.json.encode(entry))
        config = first.version.config
        return {
            "queue": first.queue,
            "version": str(first.version),
            "pool": config.pool,
            "epoch": first.epoch is not None and first.epoch,
            "key": first.key,
            "rate": first.rate or False,
            "ignores_memory_limit": first.ignores_memory_limit,
            "requests": self._requests,
            "items": self._items,
            "bytes": self._bytes,
            "max_items": config.batching.max_queued_items,
            "max_bytes": config.batching.max_queued_bytes,
            "timeout": self._timeout_ms,
            "entries": len(self._entries),
            "blobs": "" if first.shared_blobs else " ".join(first.blobs),
            "record": first.record is not None and _record(first, first.record, values),
        }

    def queued(self, entry_ids: Sequence[str]) -> None:
        """Tell each submission the ids of the entries that hold its items."""
        for entry_id, (_, _, owners) in zip(entry_ids, self._entries, strict=True):
            for submission in owners:
                submission.entry_ids.append(entry_id)


def _record(submission: Submission, record: StorageRecord, values: list[bytes]) -> dict[str, Any]:
    errors = submission.items.errors
    values.append(record.header)
    for index, error in errors.items():
        values.append(messages.encode_outcomes([messages.failed("", [index], error)]))
    return {
        "id": submission.id,
        "count": submission.items.count,
        "failed": list(errors),
        "keep": record.keep_ms,
        "idempotency": record.idempotency,
        "digest": record.digest,
        "callback": record.callback_url,
    }
