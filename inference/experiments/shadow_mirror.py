"""Sends a shadow copies of items that the champion has answered, and compares the results."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import closing
from typing import Any

from django.db import connection

from batchline.core.data.checks import check_rows, with_nulls
from batchline.core.data.items import Block, Items
from batchline.core.errors import BatchlineError, WorkerCrashed, error_from_code
from batchline.core.releases.comparison import Evidence, Sample, size_of
from batchline.core.releases.policies import Shadow
from batchline.core.versions import Version
from batchline.store.telemetry.experiment_counts import Pair, add_evidence
from inference.experiments.canary_monitor import NOT_ITS_FAULT
from inference.quality.log.entry import WITHHELD
from inference.serving.context import serving_context
from inference.serving.dispatch import dispatch
from inference.serving.dispatch_request import SHADOW, DispatchRequest, Identity
from registry.redis_client import shared_redis
from registry.releases.challengers import dismiss
from registry.versions.pipelines import current_plan

logger = logging.getLogger(__name__)

# What one process holds for one shadow, from the copy until it is compared. This bounds the time
# that comparing takes, too.
MAX_HELD_ITEMS = 512
MAX_HELD_BYTES = 32 * 2**20
# Of a larger request, a random part is copied.
_MAX_COPIED_BYTES = 4 * 2**20

# Its keys are "items" and "bytes".
_Load = Counter[str]


class ShadowMirror:
    """Copies items to one shadow from one process, and keeps both results until they are reported.

    Its memory is bounded: each item that it has no room for is counted as dropped.
    """

    def __init__(self, champion: Version, shadow: Shadow) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._champion = champion
        self.shadow = shadow
        self._samples: list[tuple[Sample, _Load]] = []
        self._dropped = 0
        self._held: _Load = Counter()

    @property
    def idle(self) -> bool:
        return not (self.tasks or self._samples or self._dropped)

    def copy(self, request: DispatchRequest, seconds: float) -> None:
        """Copy some of an answered request's items, in a task so that its reply is not delayed."""
        shares = zip(
            request.by_caller(request.items), request.by_caller(request.results), strict=True
        )
        for at, ((id, inputs), (_, results)) in enumerate(shares):
            identity = request.identity and request.identity.of_caller(at)
            self._start(self._take(id, request.key, inputs, results, seconds, identity))

    async def report(self) -> None:
        """Compare the finished samples, and add the evidence to the totals in Redis."""
        samples, dropped, self._samples, self._dropped = self._samples, self._dropped, [], 0
        try:
            if samples or dropped:
                await asyncio.to_thread(self._record, [sample for sample, _ in samples], dropped)
        finally:
            for _, load in samples:
                self._held -= load

    def _record(self, samples: list[Sample], dropped: int) -> None:
        uid, version, policy = self.shadow
        evidence = Evidence(self._champion.signature, samples, dropped)
        keep_ms = round(policy.keep_inputs_hours * 3_600_000)
        add_evidence(shared_redis(), Pair(self._champion.uid, version.uid), evidence, keep_ms)
        # The champion may share that worker, and each death would hold its items up.
        if "challenger_errors:worker_crashed" in evidence.sums:
            with closing(connection):
                dismiss(uid, "a worker's process died or hung while it ran the shadow's items")

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _take(
        self,
        id: str,
        key: str,
        inputs: Items,
        results: Items,
        seconds: float,
        identity: Identity | None,
    ) -> None:
        """Choose the items to copy, within the limits, and start them on the shadow."""
        failed = {i: e for i, e in results.errors.items() if e.code not in NOT_ITS_FAULT}
        indexes = [*failed, *(index for block in results.blocks for index in block.indexes)]
        if count := min(len(indexes), MAX_HELD_ITEMS - self._held["items"]):
            each = size_of([*inputs.blocks, *results.blocks]) // len(indexes) + 1
            room = max(0, MAX_HELD_BYTES - self._held["bytes"])
            count = min(count, _MAX_COPIED_BYTES // each + 1, room // each)
        self._dropped += len(indexes) - count
        if not count:
            return
        chosen = set(random.sample(indexes, count))
        errors = {index: failed[index] for index in chosen & failed.keys()}
        champion = Items(count, _copies(results.blocks, chosen), errors)
        sample = Sample(id, _copies(inputs.blocks, chosen), champion, seconds)
        load = Counter(items=count, bytes=size_of([*sample.inputs, *champion.blocks]))
        self._held += load
        # In a task of its own, which does not hold the whole request.
        self._start(self._run(sample, load, key, identity, whole=count == len(indexes)))

    async def _run(
        self, sample: Sample, load: _Load, key: str, identity: Identity | None, whole: bool
    ) -> None:
        try:
            items = self._checked(sample.inputs)
            sample.challenger.errors.update(items.errors)
            if items.blocks:
                began = time.monotonic()
                sample.challenger = await _run_shadow(self.shadow.version, items, key, identity)
                if whole:
                    sample.challenger_seconds = time.monotonic() - began
        except (Exception, asyncio.CancelledError) as error:
            if not isinstance(error, BatchlineError | asyncio.CancelledError):
                logger.exception("could not copy items to a shadow")
            self._dropped += load["items"]
            self._held -= load
        else:
            log = self.shadow.version.config.log
            _leave_out(
                sample, {*(log.exclude if log else ()), *(identity.excluded if identity else ())}
            )
            self._samples.append((sample, load))
            if any(isinstance(error, WorkerCrashed) for error in sample.challenger.errors.values()):
                # The copies that still wait would each bring the worker down again.
                for task in self.tasks - {asyncio.current_task()}:
                    task.cancel()

    def _checked(self, blocks: list[Block]) -> Items:
        """Return the items checked against the shadow's signature, under the same indexes."""
        signature, indexes = self.shadow.version.signature, [i for b in blocks for i in b.indexes]
        if signature == self._champion.signature:
            return Items(len(indexes), blocks)
        nulls = [with_nulls(self._champion.signature, block) for block in blocks]
        rows = [block.row(at) for block in nulls for at in range(len(block))]
        parameters = [b.parameters for b in blocks for _ in b.indexes]
        items = check_rows(self.shadow.version.reporting_signature, rows, parameters)
        for block in items.blocks:
            block.indexes = [indexes[at] for at in block.indexes]
        items.errors = {indexes[at]: error for at, error in items.errors.items()}
        return items


async def _run_shadow(version: Version, items: Items, key: str, identity: Identity | None) -> Items:
    """Run a key's items in the shadow lane, and return their results.

    The copies carry no rate, and the lane has shares of its own, so they cost the key nothing.
    """
    request = DispatchRequest(SHADOW, version, items, key, version.timeout_ms, identity=identity)
    if version.inspection.graph:
        request.plan = await serving_context().registry_cache.get(
            current_plan, version.model, version.number
        )
    await dispatch(request)
    return request.results


def _leave_out(sample: Sample, names: set[str]) -> None:
    """Take out of a sample the inputs that are never stored, and messages that may quote them."""
    if not names:
        return
    sample.inputs = [
        Block(b.indexes, {n: a for n, a in b.tensors.items() if n not in names}, b.parameters)
        for b in sample.inputs
    ]
    errors = sample.challenger.errors
    errors |= {index: error_from_code(error.code, WITHHELD) for index, error in errors.items()}


def _copies(blocks: list[Block], chosen: set[int]) -> list[Block]:
    """Return copies of the chosen items. Views would keep a whole body or reply in memory."""
    copies = []
    for block in blocks:
        if rows := [at for at, index in enumerate(block.indexes) if index in chosen]:
            tensors = {name: array[rows] for name, array in block.tensors.items()}
            copies.append(Block([block.indexes[at] for at in rows], tensors, block.parameters))
    return copies
