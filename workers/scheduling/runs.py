"""Carries out one turn of an assignment on an instance, and deals with how it ends."""

import logging
import time

from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.consumer import Unregistered
from workers.execution.instance import Instance
from workers.execution.model_errors import BrokenProcess
from workers.lifecycle.loaded_model import LoadedModel
from workers.lifecycle.model_cache import ModelCache
from workers.scheduling.assignments import Assignment, Rolling
from workers.scheduling.policy import Cost, Running
from workers.scheduling.slots import Slot

logger = logging.getLogger(__name__)


class Run:
    """One turn of an assignment. A slot calls `execute`, and the engine reads the outcome."""

    # Redis was lost during the turn, so the engine must register again.
    lost = False
    # The engine has registered again since the turn began, which handed the entries back.
    outdated = False
    seconds = 0.0
    # How many of the version's items fit in a turn of the target length. 0 is unknown.
    quick_items = 0

    def __init__(self, assignment: Assignment, loaded: LoadedModel, instance: Instance) -> None:
        self.assignment, self.loaded, self.instance = assignment, loaded, instance
        self.started, self.expected = time.monotonic(), loaded.cost

    def for_policy(self) -> Running:
        work = self.assignment
        return Running(work.uid, work.lane, self.started, self.loaded.cost, work.filling)

    def execute(self, slot: Slot, model_cache: ModelCache, measure_cores: bool) -> None:
        """Run the turn, leave its results in the slot, and give the instance back."""
        work = self.assignment
        try:
            try:
                self._run(slot, model_cache, measure_cores)
            except BrokenProcess as error:
                self._crashed(slot, model_cache, error)
        except (Unregistered, *REDIS_ERRORS):
            self.lost, work.paused = True, False
            if isinstance(work, Rolling):
                work.batch.clear()
        finally:
            slot.deadline.at = 0
            if not (work.paused and isinstance(work, Rolling)):
                model_cache.release(self.loaded, self.instance)

    def _run(self, slot: Slot, model_cache: ModelCache, measure_cores: bool) -> None:
        work, loaded, instance = self.assignment, self.loaded, self.instance
        if work.filling:
            work.fill(slot, loaded)
            if len(loaded.instances) > 1:
                slot.consumer.settle_and_wake(None)
            self.started = time.monotonic()
        if not instance.alive:
            # It died while it was idle, so these items are not to blame.
            model_cache.discard(loaded, instance)
            hand_back(work, slot, died=False)
            return
        cpu = instance.cpu_seconds if measure_cores else 0
        work.run(slot, loaded, instance)
        self.seconds = seconds = max(time.monotonic() - self.started, 1e-9)
        # A worker does as many of the version's turns at once as it has instances.
        share = seconds / max(len(loaded.instances), 1)
        slot.counters.of(loaded.name)["worker_microseconds"] += round(share * 1e6)
        cores = (instance.cpu_seconds - cpu) / seconds if measure_cores else 1
        done = slot.settlement
        if done is None or done.ran:
            loaded.cost = Cost(seconds, cores)
        if done and done.ran:
            if work.target_seconds:
                self.quick_items = done.quick_items = model_cache.adapt_batch_size(
                    loaded, done.ran, done.seconds, work.target_seconds
                )
            # Queues compete for cores, so one whose model only waits is charged little.
            done.seconds *= min(cores, 1)

    def _crashed(self, slot: Slot, model_cache: ModelCache, error: BrokenProcess) -> None:
        loaded = self.loaded
        fields = {"version": loaded.name, "uid": loaded.version.uid}
        logger.warning("the model %s; its items will run one at a time", error, extra=fields)
        self.seconds = time.monotonic() - self.started
        model_cache.discard(loaded, self.instance)
        hand_back(self.assignment, slot, died=True)


def hand_back(assignment: Assignment, slot: Slot, died: bool) -> None:
    """Return an assignment's unfinished entries to their queues, as suspects if it `died`."""
    assignment.paused = False
    for queue, ids in assignment.held().items():
        done = slot.begin(queue)
        done.returned, done.died = ids, died
