"""Connects one version's rolling batch to Redis: streams its pieces, and settles its results."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from django.utils.crypto import salted_hmac

from batchline.core.data.generation import STREAM_PARAMETER, Piece
from batchline.core.data.items import single
from batchline.core.errors import BatchlineError, Cancelled, InvalidInput
from batchline.core.versions import Version
from batchline.store.queue.consumer import ClaimedEntry
from batchline.store.queue.settlements import Settlement, Work
from batchline.store.results.token_streams import Place, Verdict
from batchline.store.telemetry.percentiles import MODEL_CALL, QUEUE_WAIT
from batchline.store.telemetry.usage import count_items, share_time
from inference.observability import metrics
from workers.execution.instance import Instance
from workers.execution.model_errors import as_result
from workers.generation.generator import Generation, read_item
from workers.generation.scheduler import Scheduler
from workers.lifecycle.examples import EXAMPLES_KEY
from workers.scheduling.slots import Slot

logger = logging.getLogger(__name__)

_UNWANTED = Cancelled("the caller no longer waits")


@dataclass
class _RunningItem:
    queue: str
    entry: ClaimedEntry
    work: Work
    place: Place
    # How many pieces Redis has been told of, and how many of them an earlier attempt made.
    sent: int
    resumed: int
    first_at: float = 0.0

    @property
    def used_by(self) -> str:
        """Return the key whose use it is. No caller asked for a shadow's copy."""
        return "" if self.queue.endswith(":shadow") else self.work.key


class RollingBatch:
    """The items that one version is generating on this worker.

    An entry holds one item, and stays claimed until that item ends. After a Redis error, `clear`
    the batch and hand the entries back: each stream then goes on from the pieces that Redis has.
    """

    def __init__(self, instance: Instance) -> None:
        assert instance.generator
        self._instance, self._generator = instance, instance.generator
        self._items: dict[Generation, _RunningItem] = {}
        explain = partial(as_result, version=instance.version)
        self._scheduler = Scheduler(instance.generator, 1, explain, self._watch)

    def __len__(self) -> int:
        return len(self._items)

    def entries(self) -> list[tuple[str, ClaimedEntry]]:
        """Return the queue and the entry of each item."""
        return [(item.queue, item.entry) for item in self._items.values()]

    def room(self, version: Version) -> int:
        """Return how many more items may join. None may while one waits for the cache."""
        return 0 if self._scheduler.waiting else _max_sequences(version) - len(self)

    def begin_turn(self, slot: Slot) -> None:
        """Use this slot from now on, and the version's present config, which may be edited."""
        self._slot = slot
        self._scheduler.max_sequences = _max_sequences(self._instance.version)

    def join(self, queue: str, entry: ClaimedEntry, refusal: BatchlineError | None) -> None:
        """Add an entry's item, or settle it at once if it is overdue, invalid or refused."""
        (work,) = entry.work
        now = time.monotonic()
        try:
            if reason := work.reason_to_skip(now) or refusal:
                raise reason
            generation = read_item(work.block.row(0), work.block.parameters)
        except BatchlineError as error:
            settlement = Settlement(queue, [entry.id])
            self._fail(settlement, work, error.bare())
            self._slot.consumer.settle(settlement)
            return
        stream = work.block.parameters.get(STREAM_PARAMETER, "")
        place = Place(entry.id, stream, work.block.indexes[0])
        if stream:
            generation.pieces = self._slot.streams.join(queue, place)
        # Whatever killed the last process may be this item, so it gets calls of its own.
        generation.deadline, generation.alone = work.deadline, entry.state.suspect
        generation.owner = "" if self._generator.over_budget else _owner(work.key)
        earlier = len(generation.pieces)
        self._items[generation] = _RunningItem(queue, entry, work, place, earlier, earlier)
        waited = max(now - work.since, 0)
        metrics.QUEUE_TIME.observe(self._counts, waited)
        QUEUE_WAIT.observe(self._counts, waited)
        self._scheduler.add(generation)
        if generation.ended:
            self._deliver(queue, [generation])

    def tick(self) -> None:
        """Advance the running items by one call of the model, and deliver what they made."""
        started = time.monotonic()
        size = len(self._scheduler.running)
        self._scheduler.tick(started)
        seconds, waiting = time.monotonic() - started, set(self._scheduler.waiting)
        ran = Counter(item.used_by for each, item in self._items.items() if each not in waiting)
        share_time(self._counts, ran, seconds)
        metrics.COMPUTE_TIME.observe(self._counts, seconds)
        MODEL_CALL.observe(self._counts, seconds)
        metrics.BATCH_SIZE.observe(self._counts, size)
        by_queue: dict[str, list[Generation]] = {}
        for generation, item in self._items.items():
            by_queue.setdefault(item.queue, []).append(generation)
        for queue, generations in by_queue.items():
            self._deliver(queue, generations)

    def clear(self) -> None:
        self._scheduler.clear()
        self._items.clear()

    @property
    def _counts(self) -> Counter[str]:
        return self._slot.counters.of(str(self._instance.version))

    def _deliver(self, queue: str, generations: Sequence[Generation]) -> None:
        """Send new pieces, drop the items that nobody waits for, and settle those that ended."""
        news = [self._news(generation) for generation in generations]
        verdicts = self._slot.streams.add(queue, [(p, new if p.stream else ()) for p, new in news])
        finished: list[str] = []
        settlement = Settlement(queue, finished)
        for generation, verdict in zip(generations, verdicts, strict=True):
            if verdict == Verdict.GO_ON and not generation.ended:
                continue
            self._scheduler.remove(generation)
            item = self._items.pop(generation)
            self._count(generation, item)
            if verdict == Verdict.LOST:
                continue
            finished.append(item.entry.id)
            count_items(self._counts, item.used_by, 1)
            if error := _UNWANTED if verdict == Verdict.UNWANTED else generation.error:
                self._fail(settlement, item.work, error)
            else:
                block = single(item.place.item, generation.outputs())
                settlement.succeed(item.work, block.indexes, block.tensors)
        if finished:
            self._slot.consumer.settle(settlement)

    def _news(self, generation: Generation) -> tuple[Place, Sequence[Piece]]:
        item = self._items[generation]
        new, item.sent = generation.pieces[item.sent :], len(generation.pieces)
        if new and not item.first_at:
            item.first_at = time.monotonic()
            if not item.resumed:
                waited = max(item.first_at - item.work.since, 0)
                metrics.FIRST_TOKEN_TIME.observe(self._counts, waited)
        return item.place, new

    def _count(self, generation: Generation, item: _RunningItem) -> None:
        if not item.first_at:
            return
        made = max(generation.generated_tokens - item.resumed, 0)
        self._counts["tokens:prompt"] += generation.prompt_tokens
        self._counts["tokens:cached"] += generation.cached_tokens
        self._counts["tokens:generated"] += made
        if made > 1:
            speed = (made - 1) / max(time.monotonic() - item.first_at, 1e-6)
            metrics.TOKEN_RATE.observe(self._counts, speed)

    def _fail(self, settlement: Settlement, work: Work, error: BatchlineError) -> None:
        if not isinstance(error, InvalidInput | Cancelled):
            version = self._instance.version
            fields = {"request_id": work.request, "version": str(version), "uid": version.uid}
            logger.warning("%s: %s", error.code, error, extra=fields)
        settlement.fail(work, work.block.indexes, error)

    @contextmanager
    def _watch(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Set the slot's deadline around a call, and record in Redis which suspects are in it.

        Only a death during a suspect's own call counts against it.
        """
        suspects = [self._items[generation] for generation in generations if generation.alone]
        self._record(suspects, running=True)
        self._slot.deadline.watch(self._instance)
        yield
        self._slot.deadline.at = 0
        self._record(suspects, running=False)

    def _record(self, items: Sequence[_RunningItem], running: bool) -> None:
        for item in items:
            settlement = Settlement(item.queue)
            settlement.record_progress(item.entry.id, 0, running)
            self._slot.consumer.settle(settlement)


def _owner(key: str) -> str:
    """Return what stands for an entry's key in a generator's cache.

    Only the server names an entry's key. A pipeline's steps and a shadow's copies have their
    caller's, and a job has one of its own. The gate's examples use no cache, which can change a
    near tie. A remote server is sent the owner, so nobody may be able to work it out.
    """
    if key in ("", EXAMPLES_KEY):
        return ""
    return salted_hmac("batchline.prefix-owner", key, algorithm="sha256").hexdigest()


def _max_sequences(version: Version) -> int:
    alone = version.inspection.runs_alone or not version.mixes_keys
    return 1 if alone else version.config.batching.max_items
