"""Runs a worker's main loop, which claims entries and gives them to slots."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile

import redis

from batchline.core.errors import BatchlineError
from batchline.core.system.machine import usable_cores
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.consumer import Claim, Consumer, NewerEntry, Unregistered
from workers.lifecycle.loaded_model import LoadedModel
from workers.lifecycle.model_cache import ModelCache
from workers.scheduling import policy
from workers.scheduling.assignments import Assignment, Background, Rolling, Suspect, Whole
from workers.scheduling.lanes import Lanes
from workers.scheduling.runs import Run, hand_back
from workers.scheduling.slots import LAST_TRY_SECONDS, Slot, SlotThreads
from workers.scheduling.standby import Standby
from workers.scheduling.turn import refuse
from workers.scheduling.yielding import Yielding
from workers.supervision.shared_state import SharedState

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2
# A version that has had no turn for this long starts without waiting for a core.
_RECENT_SECONDS = 60


class Engine:
    """Claims entries as the policy allows, and starts their turns. One thread calls `step`.

    A turn runs in a slot's thread, which delivers the results and wakes the engine. Only a brief
    turn of a model in this process runs in the calling thread, since handing it over would cost as
    much as the turn. If that one takes long after all, the standby steps the engine meanwhile.

    If Redis goes away, finished results are kept, and delivered when it is back.
    """

    def __init__(
        self,
        client: redis.Redis,
        make_consumer: Callable[[], Consumer],
        model_cache: ModelCache,
        shared_state: SharedState,
        stopping: Callable[[], bool],
    ) -> None:
        def make_slot() -> Slot:
            shared_state.slots += 1
            return Slot(
                client, make_consumer(), shared_state.runs[shared_state.slots - 1], stopping
            )

        self._model_cache = model_cache
        self._shared_state = shared_state
        self._cores = usable_cores()
        # The engine's own connection. Its settlement goes with the next claim.
        self._own = make_slot()
        self._inline = make_slot()
        self._threads = SlotThreads(make_slot)
        # Whichever thread steps the engine holds this, and only it touches what follows.
        self._lock = threading.Lock()
        self._standby = Standby(self._step_meanwhile)
        self._lanes, self._yielding = Lanes(), Yielding()
        self._running: list[Run] = []
        self._ended: deque[Run] = deque()
        self._paused: list[Assignment] = []
        # The versions that may have to wait for a core, and their last turns' starts, oldest first.
        self._recent: dict[str, policy.Demand] = {}
        self._recent_at: dict[str, float] = {}
        # How many items to take, should the queue that ran last come next.
        self._capacities: dict[str, int] = {}
        self._idle = False
        self._connected = False

    def step(self) -> None:
        """Start one turn, or wait briefly for work."""
        with self._lock:
            self._step(may_run_here=True)
        self._inline.send_counts()

    def connect(self) -> bool:
        """Deliver unsettled results, and register with Redis. Return False if Redis is away.

        Registering hands back every other entry that this consumer had claimed.
        """
        if any(slot.delivering for slot in (self._inline, *self._threads.slots)):
            return False
        try:
            self._own.settle()
            self._model_cache.register()
        except REDIS_ERRORS:
            return False
        for run in self._running:
            run.outdated = True
        while self._paused:
            self._abandon(self._paused.pop())
        self._connected, self._idle = True, False
        return True

    def pause(self) -> None:
        """Settle the last turn's results now, since the next step may be a while away."""
        with self._lock, suppress(*REDIS_ERRORS):
            self._idle = False
            self._own.settle()

    def leave(self) -> None:
        """Wait for the running turns, deliver their results, and hand back all other entries."""
        while len(self._ended) < len(self._running):
            time.sleep(0.01)
        until = time.monotonic() + LAST_TRY_SECONDS
        while (self._threads.busy or self._own.settlement) and time.monotonic() < until:
            time.sleep(0.01)
            self.pause()
        self._inline.send_counts(at_once=True)
        with suppress(*REDIS_ERRORS):
            self._model_cache.leave()

    def _step_meanwhile(self) -> None:
        with self._lock:
            if self._standby.needed and not self._own.stopping():
                self._step(may_run_here=False)

    def _step(self, may_run_here: bool) -> None:
        if not self._connected and not self.connect():
            time.sleep(0.1)
            return
        try:
            if run := self._choose():
                self._start(run, may_run_here)
        except NewerEntry as met:
            self._shared_state.newer_entry = met.format
        except Unregistered:
            self._connected = False
        except REDIS_ERRORS as error:
            logger.warning("lost Redis: %s", error)
            self._connected = False

    def _choose(self) -> Run | None:
        """Return the next turn, from paused work or from a claim, or None if there is none yet."""
        own, wait = self._own, _IDLE_SECONDS if self._idle else 0
        if wait and self._running:
            # What may be claimed is only known after the wait.
            own.settle()
            if not self._ended:
                own.consumer.wait(wait)
            wait = 0
        while self._ended:
            self._finish(self._ended.popleft())
        if not self._connected:
            return None
        plan = self._plan()
        if plan.resume is not None:
            own.settle()
            self._idle = False
            return self._lease(self._paused.pop(plan.resume))
        busy = bool(plan.ready) or not plan.lanes
        claim = own.consumer.claim(
            plan.lanes, own.settlement, wait, plan.full, self._capacities, busy
        )
        own.settlement, self._idle = None, not claim.entries and not plan.ready
        self._model_cache.want(claim.cold)
        for work in [self._paused[at] for at in plan.ready]:
            passed_over = isinstance(work, Rolling) and not claim.queue.startswith(work.uid)
            work.due = passed_over or not claim.entries
        return self._accept(claim) if claim.entries else None

    def _plan(self) -> policy.Plan:
        if not (self._running or self._paused):
            return policy.Plan(None, self._lanes.order)
        now, running = time.monotonic(), [run.for_policy() for run in self._running]
        old = takewhile(lambda uid: now - self._recent_at[uid] > _RECENT_SECONDS, self._recent_at)
        for uid in list(old):
            del self._recent[uid], self._recent_at[uid]
        paused = [
            policy.Paused(w.uid, isinstance(w, Rolling), w.due, w.has_room) for w in self._paused
        ]
        demands = self._recent | {run.assignment.uid: run.loaded.demand for run in self._running}
        return policy.plan(running, paused, demands, self._lanes.order, self._cores, now)

    def _accept(self, claim: Claim) -> Run | None:
        """Make the assignment that suits a claim. Return its first turn, if that can start now."""
        uid, lane = claim.queue.split(":")
        loaded = self._model_cache.use(uid)
        work: Assignment = Whole(claim)
        if isinstance(loaded, BatchlineError):
            refuse(self._own.begin(claim.queue), uid, claim.entries, loaded)
            return None
        if loaded and loaded.rolling:
            self._join(claim, loaded)
            return None
        if claim.entries[0].state.suspect:
            return self._lease(Suspect(claim))
        if lane == "background":
            work = Background(claim, self._yielding)
        waits = lane == "live" or (lane == "background" and not self._yielding.expects_live)
        work.filling = bool(waits and loaded and loaded.max_delay_seconds)
        return self._lease(work)

    def _join(self, claim: Claim, loaded: LoadedModel) -> None:
        """Add a claim's entries to their version's rolling batch, starting one if there is none."""
        batches = (w for w in self._paused if isinstance(w, Rolling) and w.loaded is loaded)
        if (rolling := next(batches, None)) is None:
            if (instance := loaded.acquire()) is None:
                hand_back(Whole(claim), self._own, died=False)
                return
            self._paused.append(rolling := Rolling(claim, loaded, instance))
        rolling.add(claim.queue, claim.entries)

    def _lease(self, work: Assignment) -> Run | None:
        """Find an instance for a turn. If there is no longer one, hand the work back."""
        work.paused = work.due = False
        loaded = self._model_cache.use(work.uid)
        if isinstance(work, Rolling):
            return Run(work, work.loaded, work.instance)
        if isinstance(loaded, LoadedModel) and (instance := loaded.acquire()):
            return Run(work, loaded, instance)
        # Redis may have missed its unloading, and would then offer these entries for ever.
        self._model_cache.announce_again(work.uid)
        hand_back(work, self._own, died=False)
        return None

    def _start(self, run: Run, may_run_here: bool) -> None:
        work = run.assignment
        self._running.append(run)
        brief = run.loaded.runs_inline and not work.filling and work.lane != "shadow"
        if not (may_run_here and brief):
            self._threads.run(partial(self._run_in_slot, run))
            return
        slot = self._inline
        self._lock.release()
        with self._standby:
            run.execute(slot, self._model_cache, measure_cores=False)
        if not self._lock.acquire(blocking=False):
            self._report(run, slot)
            self._lock.acquire()
            return
        if self._own.settlement:
            # The standby has left one, and only one goes with a claim.
            self._report(run, slot)
            return
        done = self._own.settlement = slot.settlement
        slot.settlement = None
        self._finish(run)
        # If no more work is known to wait, the settlement finds out, which saves an empty claim.
        self._idle = not (work.backlog or self._running or self._paused or (done and done.returned))

    def _run_in_slot(self, run: Run, slot: Slot) -> None:
        run.execute(slot, self._model_cache, measure_cores=True)
        self._report(run, slot)

    def _report(self, run: Run, slot: Slot) -> None:
        """Tell the engine, from another thread, that a turn has ended, and deliver its results."""
        slot.delivering = True
        self._ended.append(run)
        slot.deliver()

    def _finish(self, run: Run) -> None:
        """Account for a turn that has ended, and keep its assignment if that has more to run."""
        work, loaded = run.assignment, run.loaded
        self._running.remove(run)
        self._idle = False
        self._connected &= not run.lost
        if not isinstance(work, Rolling):
            self._lanes.charge(work.lane, run.seconds)
        if work.lane == "live":
            self._yielding.ran_live()
        self._capacities = {work.queue: run.quick_items}
        if self._recent.pop(work.uid, None):
            del self._recent_at[work.uid]
        if loaded.cost.seconds > policy.BRIEF_SECONDS:
            self._recent[work.uid], self._recent_at[work.uid] = loaded.demand, run.started
            # One slow turn may be the machine's doing.
            slow_again = run.expected.seconds > policy.BRIEF_SECONDS
            if slow_again and work.backlog and policy.wants_instance(loaded.demand, self._cores):
                self._model_cache.grow(loaded)
        # Background work goes on, since it may have claimed more entries after registering.
        if work.paused and run.outdated and isinstance(work, Rolling):
            self._abandon(work)
        elif work.paused:
            self._paused.append(work)

    def _abandon(self, work: Assignment) -> None:
        """Forget paused work whose entries were handed back."""
        if isinstance(work, Rolling):
            work.batch.clear()
            self._model_cache.release(work.loaded, work.instance)
