"""A request on its way into a queue, and its packing into entries."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from batchline.core.errors import Cancelled, TooLarge, Unavailable
from batchline.core.items import Block, Items
from batchline.core.parameters import parameters_key
from batchline.core.versions import Version
from batchline.store import keys, messages
from batchline.store.messages import Blobs, Outcome, Part


@dataclass(frozen=True, slots=True)
class Record:
    """What makes a request a stored one, whose results are kept for a poller."""

    header: bytes
    keep_ms: int
    # Equal for a caller's retries; `digest` tells whether the body is the same too.
    idempotency: str = ""
    digest: str = ""


@dataclass(slots=True, eq=False)
class Submission:
    """`done` ends with a refusal, or once a stored request is queued or a waiting one answered."""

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
    record: Record | None = None

    done: asyncio.Future[None] = field(init=False)
    results: Items = field(init=False)
    open: set[int] = field(init=False)
    deadline: float = field(init=False)
    parts: list[tuple[Part, int]] = field(init=False)
    blobs: Blobs = field(init=False)
    entry_ids: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.done = asyncio.Future()
        self.deadline = time.monotonic() + self.timeout_ms / 1000
        self.results = Items(self.items.count, [], dict(self.items.errors))
        self.open, self.blobs, self.entry_ids, self.parts = set(), {}, [], []
        batching = self.version.config.batching
        size, most = 0, self.version.max_items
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

    @property
    def queue(self) -> str:
        return keys.queue_name(self.version.uid, self.lane)

    @property
    def drains(self) -> bool:
        """Whether it works off what Redis already holds, and so may use the last of its memory."""
        return False

    def receive(self, outcome: Outcome) -> None:
        """Take a worker's results. The first result of an item wins."""
        if self.done.done():
            return
        error = outcome.failure()
        if isinstance(error, Cancelled):
            self.finish(
                Unavailable("a worker took this web process for dead, and skipped its items")
            )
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

    def finish(self, error: Exception | None = None) -> None:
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
            (Part(self.id, block.indexes, tensors, parameters, self.outputs, 0), size)
        )
        return size


class Group:
    """Submissions of one key to one queue, packed into shared entries and admitted together."""

    def __init__(self, submissions: Sequence[Submission]) -> None:
        self.submissions = submissions
        # For each entry: its parts, and the submissions that they come from.
        self._parts: list[list[Part]] = []
        self._owners: list[dict[Submission, None]] = []
        self._entries: list[dict[str, Any]] = []
        self._timeout_ms = 2**53
        now = time.monotonic()
        # A worker claims whole entries, and only small ones add up to full batches.
        size = submissions[0].version.max_items // 4
        for submission in submissions:
            timeout_ms = max(round((submission.deadline - now) * 1000), 1)
            self._timeout_ms = min(self._timeout_ms, timeout_ms)
            for part, part_bytes in submission.parts:
                if not self._entries or self._entries[-1]["items"] + len(part.indexes) > size:
                    self._entries.append({"items": 0, "bytes": 0, "timeout": 0, "blobs": ""})
                    self._parts.append([])
                    self._owners.append({})
                part.timeout_ms = timeout_ms
                entry = self._entries[-1]
                entry["items"] += len(part.indexes)
                entry["bytes"] += part_bytes
                if timeout_ms > entry["timeout"]:
                    entry["timeout"] = timeout_ms
                if submission.blobs:
                    entry["blobs"] += "".join(f" {t.blob}" for t in part.tensors if t.blob)
                self._parts[-1].append(part)
                self._owners[-1][submission] = None

    def arguments(self, values: list[bytes]) -> dict[str, Any]:
        """This group for `enqueue.lua`. Its binary values are appended to `values`."""
        first = self.submissions[0]
        for entry, parts, owners in zip(self._entries, self._parts, self._owners, strict=True):
            entry["requests"] = len(owners)
            values.append(messages.encode(messages.Entry(messages.FORMAT, parts)))
        config = first.version.config
        return {
            "queue": first.queue,
            "version": str(first.version),
            "pool": config.pool,
            "epoch": first.epoch is not None and first.epoch,
            "key": first.key,
            "rate": first.rate or False,
            "drains": first.drains,
            "requests": len(self.submissions),
            "items": sum([entry["items"] for entry in self._entries]),
            "bytes": sum([entry["bytes"] for entry in self._entries]),
            "max_items": config.batching.max_queued_items,
            "max_bytes": config.batching.max_queued_bytes,
            "timeout": self._timeout_ms,
            "entries": self._entries,
            "record": first.record is not None and _record(first, first.record, values),
        }

    def queued(self, entry_ids: Sequence[str]) -> None:
        for entry_id, owners in zip(entry_ids, self._owners, strict=True):
            for submission in owners:
                submission.entry_ids.append(entry_id)


def _record(submission: Submission, record: Record, values: list[bytes]) -> dict[str, Any]:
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
    }
