"""Runs shadow batches in a thread beside the engine's, so that no live item waits for one."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

import redis

from batchline.core.errors import WorkerCrashed
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.consumer import Claim
from batchline.store.queue.settlements import Settlement
from batchline.store.telemetry.counters import Counters, add_counts
from batchline.store.telemetry.experiment_counts import wake_worker
from workers.lifecycle.model_cache import LoadedModel
from workers.scheduling.turn import Turn
from workers.supervision.shared_state import SharedState

_CRASHED = WorkerCrashed("the worker's process died or hung while it held this copy")


class ShadowRunner:
    """Runs one shadow batch at a time.

    Meanwhile `busy` holds the uid of its version, which the engine must not run.
    """

    def __init__(self, client: redis.Redis, consumer: str, shared_state: SharedState) -> None:
        self.busy: list[str] = []
        self._client = client
        self._consumer = consumer
        self._shared_state = shared_state
        self._thread = ThreadPoolExecutor(1, "shadow")
        self._running: Future[Settlement] = Future()

    def start(self, claim: Claim, loaded: LoadedModel) -> None:
        """Start running a claim in the shadow thread. The engine is woken when it ends."""
        self.busy = [claim.queue.partition(":")[0]]
        self._running = self._thread.submit(self._run, claim, loaded)
        self._running.add_done_callback(self._wake)

    def collect(self, settle: Callable[[Settlement], object]) -> float | None:
        """Settle the batch and return the seconds that it took, or None if it still runs."""
        if not self._running.done():
            return None
        settlement = self._running.result()
        settle(settlement)
        self.busy, self._running = [], Future()
        return settlement.seconds

    def wait(self) -> None:
        if self.busy:
            wait([self._running])

    def _run(self, claim: Claim, loaded: LoadedModel) -> Settlement:
        settlement, counters = Settlement(claim.queue, [e.id for e in claim.entries]), Counters()
        turn = Turn(loaded, self._shared_state.shadow, counters, settlement)
        claimed = [work for entry in claim.entries for work in entry.work]
        if claim.entries[0].state.suspect:
            # Finding the culprit would cost live traffic two more deaths.
            for work in claimed:
                turn.fail(work, work.block.indexes, _CRASHED)
        else:
            turn.run(claimed)
        with suppress(*REDIS_ERRORS):
            add_counts(self._client, counters.take())
        return settlement

    def _wake(self, _: object) -> None:
        with suppress(*REDIS_ERRORS):
            wake_worker(self._client, self._consumer)
