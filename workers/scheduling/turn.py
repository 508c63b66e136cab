"""Runs one turn: passes claimed items to a version's executor, and sorts the results by request."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import Self, TypeVar

from msgspec.structs import replace

from batchline.core.data.items import Block
from batchline.core.errors import BatchlineError, InvalidInput
from batchline.store.queue.settlements import Settlement, Work
from batchline.store.telemetry.counters import Counters
from inference.observability import tracing
from inference.observability.metrics import BATCH_SIZE, COMPUTE_TIME, QUEUE_TIME
from workers.execution.executor import Executor
from workers.lifecycle.model_cache import LoadedModel
from workers.supervision.shared_state import SharedState

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Turn:
    """Runs claimed items of one version, and records each one's result in a settlement.

    It also records the metrics, and sets the deadline after which the watchdog kills the process.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        shared_state: SharedState,
        counters: Counters,
        settlement: Settlement,
    ) -> None:
        self._loaded = loaded
        self._shared_state = shared_state
        self._counters = counters
        self._settlement = settlement

    def run(self, claimed: Sequence[Work]) -> None:
        """Give every item one result. Overdue and abandoned ones never reach the model."""
        started = time.monotonic()
        model = self._loaded.model
        wanted = []
        for work in claimed:
            if reason := work.reason_to_skip(started):
                self._settlement.fail(work, work.block.indexes, reason)
            elif isinstance(model, BatchlineError):
                self.fail(work, work.block.indexes, model)
            else:
                wanted.append(work)
        if wanted and isinstance(model, Executor):
            for group in batch_groups(self._loaded, wanted, attrgetter("key")):
                self._execute(model, group, time.monotonic())
        self._settlement.seconds += time.monotonic() - started

    def fail(self, work: Work, indexes: list[int], error: BatchlineError) -> None:
        """Give these items an error. It is logged unless the caller's input was at fault."""
        if not isinstance(error, InvalidInput):
            fields = {"request_id": work.request, "version": self._loaded.name, "items": indexes}
            logger.warning("%s: %s", error.code, error, extra=fields)
        self._settlement.fail(work, indexes, error)

    def __enter__(self) -> None:
        """Start timing one call of the model, and set its deadline."""
        self._began = time.monotonic()
        self._shared_state.run_deadline = self._began + self._timeout

    def __exit__(self, *_: object) -> None:
        ended = time.monotonic()
        self._shared_state.run_deadline = ended + self._timeout
        COMPUTE_TIME.observe(self._counts, ended - self._began)

    def _watch(self, size: int) -> Self:
        BATCH_SIZE.observe(self._counts, size)
        return self

    def _execute(self, executor: Executor, wanted: Sequence[Work], started: float) -> None:
        """Run several requests' items together, and give each request its own results."""
        self._counts = counts = self._counters.of(self._loaded.name)
        self._timeout = executor.version.config.batching.run_timeout_ms / 1000
        # The executor sees the items of all requests numbered from 0. These map each
        # number back to its request and its index there.
        owners: list[int] = []
        own_indexes: list[int] = []
        blocks = []
        for owner, work in enumerate(wanted):
            size = len(work.block.indexes)
            numbers = list(range(len(owners), len(owners) + size))
            blocks.append(Block(numbers, work.block.tensors, work.block.parameters))
            owners += [owner] * size
            own_indexes += work.block.indexes
            QUEUE_TIME.observe(counts, max(started - work.since, 0), size)
        self._shared_state.run_deadline = started + self._timeout
        results = executor.run(blocks, self._watch)
        self._shared_state.run_deadline = 0
        self._settlement.ran += len(owners)
        if tracing.ON:
            tracing.ran(
                self._loaded.name, {w.request: w.since for w in wanted}, started, len(owners)
            )

        for number, error in results.errors.items():
            self.fail(wanted[owners[number]], [own_indexes[number]], error)
        for block in results.blocks:
            begin = 0
            for owner, run in groupby(block.indexes, owners.__getitem__):
                indexes = list(map(own_indexes.__getitem__, run))
                end = begin + len(indexes)
                tensors = {name: array[begin:end] for name, array in block.tensors.items()}
                self._settlement.succeed(wanted[owner], indexes, tensors)
                begin = end


def batch_groups(
    loaded: LoadedModel, claimed: list[T], key_of: Callable[[T], str]
) -> Iterable[list[T]]:
    """Split what was claimed into the groups that may share a batch: one, or one for each key."""
    if not isinstance(loaded.model, Executor) or loaded.model.version.mixes_keys:
        return (claimed,)
    by_key: dict[str, list[T]] = {}
    for each in claimed:
        by_key.setdefault(key_of(each), []).append(each)
    return by_key.values()


def one_by_one(claimed: Sequence[Work], skip: int) -> Iterator[tuple[int, Work]]:
    """Yield each item after the first `skip` as work of its own, with its position."""
    singles = (
        replace(work, block=work.block.slice(at, at + 1))
        for work in claimed
        for at in range(len(work.block))
    )
    return islice(enumerate(singles), skip, None)
