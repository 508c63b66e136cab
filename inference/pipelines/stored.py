"""Runs pipelines' stored requests. Any web process can, and takes over from one that died."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from batchline.core.data.items import Items
from batchline.core.errors import BatchlineError, ModelError, RetryLater
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.consumer import Claim, ClaimedEntry, Unregistered
from batchline.store.queue.pipeline_consumer import (
    DRIVERS_POOL,
    Claimed,
    Pending,
    PipelineConsumer,
    requests_wait,
)
from batchline.store.queue.settlements import Settlement, Work
from batchline.store.results.stored_requests import StoredHeader
from inference.pipelines.run import Deliver
from inference.quality.log.buffer import BUFFER
from inference.serving.context import ServingContext, serving_context
from inference.serving.dispatch import dispatch
from inference.serving.dispatch_request import STORED_PIPELINE, DispatchRequest, Identity
from inference.serving.redis_link import RedisLink
from registry.versions.pipelines import current_plan

logger = logging.getLogger(__name__)

T = TypeVar("T")

_LOOK_SECONDS = 0.25
_IDLE_SECONDS = 2
_CLAIM_ITEMS = 256
# For each pipeline, so that one whose step has no worker holds up no other.
_MAX_ITEMS = 2048
_MAX_BYTES = 256 * 2**20


@dataclass(slots=True)
class _Driven:
    """A claimed entry that is being run, with its pipeline's uid and its size."""

    task: asyncio.Task[None]
    uid: str
    items: int
    bytes: int


class StoredPipelineDriver:
    """Claims pipelines' stored requests from Redis, dispatches them, and stores the results.

    It is to a pipeline what a worker is to a model. Results are stored as they come, so a process
    that takes over runs only the items that have none.
    """

    pool = DRIVERS_POOL
    # What an item's error says could not run.
    subject = "the pipeline"

    def __init__(self, context: ServingContext, link: RedisLink) -> None:
        self._link = link
        self._context = context
        self._woken = asyncio.Event()
        self._driven: dict[tuple[str, str], _Driven] = {}
        self._running: dict[Claimed, asyncio.Task[None]] = {}
        self._outbox: dict[str, Settlement] = {}
        self._capacities: dict[str, int] = {}

    def wake(self) -> None:
        """Look for work now, rather than at the next interval."""
        self._woken.set()

    async def run(self) -> None:
        """Wait for stored requests and run them, until this task is cancelled."""
        me = asyncio.current_task()
        try:
            # Before Python 3.12, a cancellation can be lost inside Redis's client.
            while me and not me.cancelling():
                await self._rest()
                try:
                    if await requests_wait(self._link.redis, self.pool):
                        await self._work(PipelineConsumer(self._link.blocking_redis, self.pool))
                except (*REDIS_ERRORS, Unregistered) as error:
                    logger.debug("stopped driving pipelines: %r", error)
                except Exception:
                    logger.exception("could not drive pipelines")
        finally:
            _drivers.pop(self._context, None)

    async def _rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                await self._woken.wait()
        self._woken.clear()

    async def _work(self, consumer: PipelineConsumer) -> None:
        """Settle and claim entries until there has been nothing to do for a while.

        After any failure, every claimed entry is handed back to its queue.
        """
        busy_at = checked_at = time.monotonic()
        exchange: asyncio.Future[Any] = self._link.in_thread(consumer.open)
        try:
            await asyncio.shield(exchange)
            cold: list[str] = []
            while self._driven or self._outbox or time.monotonic() - busy_at < _IDLE_SECONDS:
                watched = []
                if time.monotonic() - checked_at > _LOOK_SECONDS:
                    checked_at, watched = time.monotonic(), list(self._running)
                settlements, self._outbox = list(self._outbox.values()), {}
                capacities = self._capacity_changes(cold)
                exchange = self._link.in_thread(
                    partial(_exchange, consumer, settlements, capacities, watched)
                )
                claim, requests, closed = await asyncio.shield(exchange)
                for key in self._running.keys() & closed:
                    self._running[key].cancel()
                for entry, pending in zip(claim.entries, requests, strict=True):
                    self._begin(claim.queue, entry, pending)
                cold = claim.cold
                if claim.entries or settlements or self._driven:
                    busy_at = time.monotonic()
                if not claim.entries and self._capacities.keys() >= set(cold):
                    await self._rest()
        finally:
            tasks = [driven.task for driven in self._driven.values()]
            for task in tasks:
                task.cancel()
            # Only one thread may use the consumer at a time.
            await asyncio.gather(exchange, *tasks, return_exceptions=True)
            self._outbox, self._capacities = {}, {}
            with suppress(*REDIS_ERRORS):
                await self._link.in_thread(consumer.close)

    def _capacity_changes(self, cold: list[str]) -> dict[str, int]:
        """Return how many items to claim at once, for each pipeline for which that changed."""
        items: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for driven in self._driven.values():
            items[driven.uid] += driven.items
            sizes[driven.uid] += driven.bytes
        capacities = {
            uid: _CLAIM_ITEMS if items[uid] < _MAX_ITEMS and sizes[uid] < _MAX_BYTES else 0
            for uid in (*self._capacities, *cold)
        }
        changes = {
            uid: size for uid, size in capacities.items() if self._capacities.get(uid) != size
        }
        self._capacities = capacities
        return changes

    def _begin(self, queue: str, entry: ClaimedEntry, pending: list[Pending]) -> None:
        key = queue, entry.id
        for work in entry.work:
            if work.log_as and work.request not in entry.state.abandoned:
                BUFFER.await_results(self._link.blocking_redis, queue, work)
        size = sum(a.nbytes for work in entry.work for a in work.block.tensors.values())
        task = asyncio.create_task(self._drive(queue, entry, pending))
        self._driven[key] = _Driven(task, queue.partition(":")[0], entry.state.items, size)
        task.add_done_callback(lambda _: self._driven.pop(key))

    async def _drive(self, queue: str, entry: ClaimedEntry, pending: list[Pending]) -> None:
        """Run an entry's unfinished items, and mark the entry finished."""
        runs = {
            Claimed(queue, entry.id, each.work.request): asyncio.create_task(self._run(queue, each))
            for each in pending
        }
        self._running |= runs
        try:
            # A request that is cancelled must not end the others.
            await asyncio.gather(*runs.values(), return_exceptions=True)
        finally:
            for key in runs:
                del self._running[key]
        settlement = self._settlement(queue)
        settlement.finished = [*settlement.finished, entry.id]
        settlement.ran += entry.state.items

    async def _run(self, queue: str, pending: Pending) -> None:
        """Run one request's items through their pipeline."""
        work, blocks = pending.work, pending.blocks
        deliver = partial(self._deliver, queue, work)
        try:
            items = Items(sum(map(len, blocks)), blocks)
            await dispatch(await self._request(work, pending, items, deliver))
        except Exception as error:
            if not isinstance(error, BatchlineError):
                logger.exception("%s failed", self.subject, extra={"request_id": work.request})
            reason = str(error) if isinstance(error, BatchlineError) else "see the server's log"
            # Items that have a result keep it.
            indexes = [index for block in blocks for index in block.indexes]
            failure = ModelError(f"{self.subject} could not run: {reason}")
            self._settlement(queue).fail(work, indexes, failure)

    async def _request(
        self, work: Work, pending: Pending, items: Items, deliver: Deliver
    ) -> DispatchRequest:
        header, pinned = pending.header, tuple(pending.header.steps.items())
        plan = await self._read_registry(current_plan, header.model, header.version, pinned)
        return DispatchRequest(
            STORED_PIPELINE,
            plan.version,
            items,
            pending.owner,
            ms_left(work),
            plan=plan,
            identity=_identity(work, header),
            deliver=deliver,
        )

    async def _read_registry(self, read: Callable[..., T], *arguments: Hashable) -> T:
        while True:
            try:
                return await self._context.registry_cache.get(read, *arguments)
            except RetryLater:
                # The database is away. If it stays so, the request's deadline cancels this task.
                await asyncio.sleep(1)
                await self._context.registry_cache.sync()

    def _deliver(self, queue: str, work: Work, results: Items) -> None:
        settlement = self._settlement(queue)
        for block in results.blocks:
            settlement.succeed(work, block.indexes, block.tensors)
        for index, error in results.errors.items():
            settlement.fail(work, [index], error)

    def _settlement(self, queue: str) -> Settlement:
        self.wake()
        return self._outbox.setdefault(queue, Settlement(queue))


def ms_left(work: Work) -> int:
    return math.ceil((work.deadline - time.monotonic()) * 1000)


def _identity(work: Work, header: StoredHeader) -> Identity:
    came = time.time() - (time.monotonic() - work.since)
    ids = header.item_ids
    return Identity([work.request], len(ids), ids, (), came, header.log_excludes)


def _exchange(
    consumer: PipelineConsumer,
    settlements: list[Settlement],
    capacities: dict[str, int],
    watched: list[Claimed],
) -> tuple[Claim, list[list[Pending]], list[Claimed]]:
    consumer.settle(settlements)
    claim = consumer.claim(capacities)
    return claim, consumer.read(claim.entries), consumer.closed(watched)


_drivers: dict[ServingContext, StoredPipelineDriver] = {}


def driver() -> StoredPipelineDriver:
    """Return the running loop's driver. It starts on first use, and stops with its context."""
    context = serving_context()
    if context not in _drivers:
        _drivers[context] = StoredPipelineDriver(context, context.main)
        context.keep_running(_drivers[context].run())
    return _drivers[context]
