"""Holds a request's checked items on their way to a queue, and gathers its results."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from batchline.core.data.items import Block, Items
from batchline.core.data.parameters import parameters_key
from batchline.core.errors import BatchlineError, Cancelled, TooLarge, Unavailable
from batchline.core.system.reservations import Reservation, reserved
from batchline.core.versions import Version
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.messages import Blobs, EntryPart
from batchline.store.queue.shared_blobs import SharedBlob

# A larger request is not merged with others.
_SMALL_BYTES = 2**15

# By uid and lane: how many items a worker last said that it runs in one short turn.
quick_items: dict[tuple[str, keys.Lane], int] = {}


def entry_items(version: Version, lane: keys.Lane) -> int:
    """Return the most items for one entry: one batch or, if the model is fast, several."""
    batches = quick_items.get((version.uid, lane), 0) // version.max_items
    return max(batches, 1) * version.max_items


def shared_items(version: Version, lane: keys.Lane) -> int:
    """Return the most items for an entry that requests share.

    A worker claims whole entries, and only small ones add up to full batches.
    """
    return entry_items(version, lane) // 4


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
    # Whether whoever claims its items is to put them in the prediction log.
    logged: bool = False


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
    # Set if it holds several callers' requests, each with an equal share of the items: their ids.
    ids: Sequence[str] = ()

    done: asyncio.Future[None] = field(init=False)
    results: Items = field(init=False)
    open: set[int] = field(init=False)
    deadline: float = field(init=False)
    # Empty for a small request, whose blocks are packed with those of others in `merging`.
    parts: list[EntryPart] = field(init=False)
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
    traceparent: str = field(init=False, default="")
    # The requests that Redis has been told are abandoned.
    abandoned: Sequence[str] = field(init=False, default=())

    def __post_init__(self) -> None:
        self.done = asyncio.Future()
        self.deadline = time.monotonic() + self.timeout_ms / 1000
        self.results = Items(self.items.count, [], dict(self.items.errors))
        self.open, self.blobs, self.shared_blobs, self.entry_ids, self.parts = set(), {}, {}, [], []
        blocks, batching = self.items.blocks, self.version.config.batching
        for block in blocks:
            self.open.update(block.indexes)
        count, size = len(self.open), _SMALL_BYTES
        if not (self.record or self.ids) and count <= shared_items(self.version, self.lane):
            size = _small_size(blocks)
        # A character takes up to four bytes.
        fits = count <= batching.max_queued_items and 4 * size <= batching.max_queued_bytes
        self.size = size if size < _SMALL_BYTES and fits else self._pack()
        # For the copy that a worker reads, and for results as large.
        self.reservation.expect(2 * self.size)

    @property
    def queue(self) -> str:
        return keys.queue_name(self.version.uid, self.lane)

    @property
    def ignores_memory_limit(self) -> bool:
        """Return whether it works off what Redis holds, and so may use the last of its memory."""
        return False

    def receive(self, block: Block, error: BatchlineError | None) -> None:
        """Take a worker's results: tensors, or one error. The first result of an item wins."""
        if self.done.done():
            return
        if isinstance(error, Cancelled) and not self.open.isdisjoint(block.indexes):
            skipped = Unavailable("a worker took this web process for dead, and skipped its items")
            # After a second sending, these are the first one's entries.
            if not self.sent_again:
                self.finish(BlobUnreachable() if self.shared_blobs else skipped)
            return
        if isinstance(error, Unavailable):
            self.finish(error)
            return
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

    def close(self, error: BatchlineError) -> None:
        """Give `error` as the result of the items that are still open, and complete `done`.

        They stay in `open`, so that they are then taken from the queue.
        """
        if not self.done.done():
            self.results.errors.update(dict.fromkeys(self.open, error))
            self.finish()

    def leave(self, positions: Sequence[int], error: BatchlineError) -> list[str]:
        """Give `error` to the open items of these coalesced requests, and return their ids."""
        rows = self.items.count // len(self.ids)
        indexes = self.open.intersection([at * rows + n for at in positions for n in range(rows)])
        self.results.errors.update(dict.fromkeys(indexes, error))
        self.open -= indexes
        if not self.open:
            self.finish()
        return [self.ids[at] for at in positions]

    def start_again(self) -> None:
        """Get ready to be sent once more, with only the parts that have open items."""
        self.done = asyncio.Future()
        self.parts = [part for part in self.parts if not self.open.isdisjoint(part.indexes)]
        names = {tensor.blob for part in self.parts for tensor in part.tensors}
        self.blobs = {name: data for name, data in self.blobs.items() if name in names}
        self.entry_ids, self.rate, self.epoch, self.sent_again = [], None, None, True
        self.abandoned = ()

    def finish(self, error: Exception | None = None) -> None:
        """Complete `done`, with `error` if one is given. Only the first call counts."""
        if self.done.done():
            return
        if error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)

    def _pack(self) -> int:
        """Pack the blocks into parts that each fit an entry, and return their size."""
        batching = self.version.config.batching
        size, most = 0, entry_items(self.version, self.lane)
        own = list(range(self.items.count // len(self.ids))) if self.ids else []
        merged = [(id, own) for id in self.ids]
        for whole in self.items.blocks:
            parameters = parameters_key(whole.parameters)
            for at in range(0, len(whole), most):
                block = whole if len(whole) <= most else whole.slice(at, at + most)
                tensors = messages.pack(block.tensors, self.blobs)
                part = EntryPart(self.id, block.indexes, tensors, parameters, self.outputs, 0)
                part.merged = merged
                if self.record and self.record.logged:
                    part.log_as = str(self.version)
                self.parts.append(part)
                size += part.size(self.blobs)
                if size > batching.max_queued_bytes or len(self.open) > batching.max_queued_items:
                    raise TooLarge(
                        f"the request is more than the queue of {self.version} holds: "
                        f"{batching.max_queued_items} items and {batching.max_queued_bytes} bytes"
                    )
        return size


def _small_size(blocks: Sequence[Block]) -> int:
    """Return about how many bytes the blocks hold, without encoding their texts."""
    size = 0
    for block in blocks:
        for array in block.tensors.values():
            size += array.nbytes
            if array.dtype.hasobject and size < _SMALL_BYTES:
                size += sum(map(len, array.flat))
    return size
