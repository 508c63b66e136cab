"""Runs one turn: passes claimed items to an instance, and sorts the results by request."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import replace

from batchline.core.data.items import Block
from batchline.core.errors import BatchlineError, InvalidInput
from batchline.core.versions import Version
from batchline.store.queue.consumer import ClaimedEntry
from batchline.store.queue.settlements import Settlement, Work
from batchline.store.telemetry.percentiles import MODEL_CALL, QUEUE_WAIT
from batchline.store.telemetry.usage import count_items, share_time
from inference.observability import tracing
from inference.observability.metrics import BATCH_SIZE, COMPUTE_TIME, QUEUE_TIME
from workers.execution.calls import Calls
from workers.execution.instance import Instance
from workers.runtimes.contributions import CONTRIBUTIONS, EXPLAINED
from workers.scheduling.slots import Slot

logger = logging.getLogger(__name__)

T = TypeVar("T")
_KEY_OF_WORK = attrgetter("key")


class Turn:
    """Runs claimed items on an instance, and records each one's result in a settlement.

    It also records the metrics and, for a model in this process, sets the slot's deadline.
    """

    def __init__(self, instance: Instance, slot: Slot, settlement: Settlement) -> None:
        self._instance = instance
        self._name = str(instance.version)
        self._slot = slot
        self._settlement = settlement

    def run(self, claimed: Sequence[Work]) -> None:
        """Give every item one result. Overdue and abandoned ones never reach the model."""
        started = time.monotonic()
        wanted = []
        for work in claimed:
            if reason := work.reason_to_skip(started):
                self._settlement.fail(work, work.block.indexes, reason)
            else:
                wanted.append(work)
        if wanted:
            for group in batch_groups(self._instance.version, wanted, _KEY_OF_WORK):
                self._execute(group, time.monotonic())
        self._settlement.seconds += time.monotonic() - started

    def _beat(self) -> None:
        self._slot.deadline.watch(self._instance)

    def _execute(self, wanted: Sequence[Work], started: float) -> None:
        """Run several requests' items together, and give each request its own results."""
        counts = self._slot.counters.of(self._name)
        # The instance sees the items of all requests numbered from 0. These map each
        # number back to its request and its index there.
        owners: list[int] = []
        own_indexes: list[int] = []
        blocks = []
        # No caller asked for a shadow's copies, so they are no key's use.
        is_copy = self._settlement.queue.endswith(":shadow")
        items_of: dict[str, int] = {}
        offered = self._instance.version.signature.on_request
        for owner, work in enumerate(wanted):
            size = len(work.block.indexes)
            numbers = list(range(len(owners), len(owners) + size))
            explains = offered and CONTRIBUTIONS in work.outputs
            parameters = EXPLAINED if explains else work.block.parameters
            blocks.append(Block(numbers, work.block.tensors, parameters))
            owners += [owner] * size
            own_indexes += work.block.indexes
            key = "" if is_copy else work.key
            items_of[key] = items_of.get(key, 0) + size
            waited = max(started - work.since, 0)
            QUEUE_TIME.observe(counts, waited, size)
            QUEUE_WAIT.observe(counts, waited, size)
        calls = Calls(self._beat)
        self._beat()
        results = self._instance.run(blocks, calls)
        self._slot.deadline.at = 0
        share_time(counts, items_of, time.monotonic() - started)
        for key, size in items_of.items():
            count_items(counts, key, size)
        for size, seconds in calls.timings:
            BATCH_SIZE.observe(counts, size)
            COMPUTE_TIME.observe(counts, seconds)
            MODEL_CALL.observe(counts, seconds)
        self._settlement.ran += len(owners)
        if tracing.ON:
            tracing.ran(self._name, wanted, started)

        for number, error in results.errors.items():
            work = wanted[owners[number]]
            fail_work(self._settlement, self._name, work, [own_indexes[number]], error)
        for block in results.blocks:
            begin = 0
            for owner, run in groupby(block.indexes, owners.__getitem__):
                indexes = list(map(own_indexes.__getitem__, run))
                end = begin + len(indexes)
                tensors = {name: array[begin:end] for name, array in block.tensors.items()}
                self._settlement.succeed(wanted[owner], indexes, tensors)
                begin = end


def fail_work(
    settlement: Settlement, version: str, work: Work, indexes: list[int], error: BatchlineError
) -> None:
    """Give some items an error. It is logged unless the caller's input was at fault."""
    if not isinstance(error, InvalidInput):
        uid = settlement.queue.partition(":")[0]
        for request, own in work.shares(indexes):
            fields = {"request_id": request, "version": version, "uid": uid, "items": own}
            logger.warning("%s: %s", error.code, error, extra=fields)
    settlement.fail(work, indexes, error)


def refuse(
    settlement: Settlement, version: str, entries: Sequence[ClaimedEntry], error: BatchlineError
) -> None:
    """Give every item of some entries an error, without running it."""
    now = time.monotonic()
    for work in [work for entry in entries for work in entry.work]:
        if reason := work.reason_to_skip(now):
            settlement.fail(work, work.block.indexes, reason)
        else:
            fail_work(settlement, version, work, work.block.indexes, error)
    settlement.finished = [entry.id for entry in entries]


def batch_groups(
    version: Version, claimed: list[T], key_of: Callable[[T], str]
) -> Iterable[list[T]]:
    """Split what was claimed into the groups that may share a batch: one, or one for each key."""
    if version.mixes_keys:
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
