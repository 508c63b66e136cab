"""Runs a worker's main loop, which claims entries, runs them and settles their results."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

import redis

from batchline.core.errors import WorkerCrashed
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.consumer import Claim, ClaimedEntry, Consumer, Unregistered
from batchline.store.queue.settlements import Settlement
from batchline.store.results.token_streams import StreamWriter
from batchline.store.telemetry.counters import Counters, add_counts
from workers.generation.batch import EngineServices
from workers.generation.turns import RollingTurns
from workers.lifecycle.model_cache import LoadedModel, ModelCache
from workers.scheduling.batch_sizing import BACKGROUND_SECONDS, QUICK_SECONDS
from workers.scheduling.lanes import Lanes
from workers.scheduling.shadow_runner import ShadowRunner
from workers.scheduling.turn import Turn, batch_groups, one_by_one
from workers.scheduling.yielding import Sliced, Yielding
from workers.supervision.shared_state import SharedState

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 0.2
_COUNTS_SECONDS = 0.2
_TOP_UP_SECONDS = 0.001
# After this long, a turn starts no further key's batch, so that finished results are delivered.
_KEYS_SECONDS = 0.05
_KEY_OF_ENTRY = attrgetter("state.key")
_MAX_DEATHS = 2
# How long a stopping worker keeps trying to deliver results to a Redis that is away.
_LAST_TRY_SECONDS = 5
_CRASHED = WorkerCrashed("the worker's process died or hung twice while running this item alone")


class Engine:
    """Decides what a worker does next. One thread calls `step` again and again.

    Each step claims entries of one queue, and runs them in one of five modes. Live entries run at
    once. Background entries run in slices, so that live ones can come between. Shadow entries run
    in another thread. The entries of a process that died run one item at a time. Entries of a model
    that generates text join its rolling batch.

    If Redis goes away, the engine keeps its finished results and delivers them when it is back.
    """

    def __init__(
        self,
        client: redis.Redis,
        consumer: Consumer,
        model_cache: ModelCache,
        shared_state: SharedState,
        stopping: Callable[[], bool],
    ) -> None:
        self._client = client
        self._consumer = consumer
        self._model_cache = model_cache
        self._shared_state = shared_state
        self._stopping = stopping
        self._lanes = Lanes()
        self._counters = Counters()
        self._counted_at = 0.0
        services = EngineServices(
            consumer, StreamWriter(client, consumer.consumer), shared_state, self._counters
        )
        self._rolling = RollingTurns(model_cache, services, stopping)
        self._shadow_runner = ShadowRunner(client, consumer.consumer, shared_state)
        # The last turn's results. They go with the next claim, and are kept until Redis has them.
        self._unsettled: Settlement | None = None
        self._sliced: Sliced | None = None
        # How many items to take, should the queue that ran last come next.
        self._capacities: dict[str, int] = {}
        self._yielding = Yielding(consumer.live_waits)
        self._idle = False
        self._connected = False

    def step(self) -> None:
        """Settle the last turn's results, then claim and run one turn, or wait briefly for work."""
        if not self._connected and not self.connect():
            time.sleep(0.1)
            return
        try:
            rolling, shadow = self._rolling, self._shadow_runner
            if shadow.busy and (seconds := shadow.collect(self._consumer.settle)) is not None:
                self._lanes.charge("shadow", seconds)
                self._idle = False
            wait = _IDLE_SECONDS if self._idle and not rolling.batches else 0
            lanes = self._lanes.order
            if self._sliced:
                # The background lane's next work is already claimed.
                lanes = lanes[: lanes.index("background")]
            full = rolling.full()
            if shadow.busy:
                lanes, full = [lane for lane in lanes if lane != "shadow"], full + shadow.busy
            busy = self._sliced is not None
            claim = self._consumer.claim(lanes, self._unsettled, wait, full, self._capacities, busy)
            self._unsettled, self._idle = None, not claim.entries and not self._sliced
            self._model_cache.want(claim.cold)
            if claim.entries:
                self._serve(claim)
            elif self._sliced:
                self._run_slices(self._sliced)
            if rolling.batches:
                self._settle()
                rolling.advance(self._idle)
                self._idle = False
            self._send_counts()
        except Unregistered:
            self._connected = False
        except REDIS_ERRORS as error:
            logger.warning("lost Redis: %s", error)
            self._connected = False

    def connect(self) -> bool:
        """Deliver unsettled results, and register with Redis. Return False if Redis is away.

        Registering hands back every other entry that this consumer had claimed.
        """
        self._rolling.clear()
        self._sliced = None
        try:
            self._settle()
            self._model_cache.register()
        except REDIS_ERRORS:
            return False
        self._connected, self._idle = True, False
        return True

    def pause(self) -> None:
        """Settle the last turn's results now, since the next step may be a while away."""
        with suppress(*REDIS_ERRORS):
            self._settle()
        self._idle = False

    def leave(self) -> None:
        """Deliver the last results and counts, and hand back all that is still claimed."""
        until = time.monotonic() + _LAST_TRY_SECONDS
        while self._unsettled and not self.connect() and time.monotonic() < until:
            time.sleep(0.1)
        with suppress(*REDIS_ERRORS):
            add_counts(self._client, self._counters.take())
            self._model_cache.leave()

    def _serve(self, claim: Claim) -> None:
        """Run a claim in the mode that suits it, and charge the time to its lane."""
        uid, lane = claim.queue.split(":")
        loaded = self._model_cache.use(uid)
        if loaded is None:
            # It was evicted between the claim and now.
            self._connected = False
            return
        if self._rolling.takes(loaded):
            seconds = self._join(claim, loaded)
        elif lane == "shadow":
            self._shadow_runner.start(claim, loaded)
            return
        elif claim.entries[0].state.suspect:
            # Wait for the shadow's batch, so that a crash can only be this item's fault.
            self._shadow_runner.wait()
            seconds = self._run_singly(claim.queue, claim.entries[0], loaded)
        elif lane == "background":
            entries = claim.entries if self._yielding.expects_live else self._fill(claim, loaded)
            self._run_slices(Sliced(claim.queue, entries))
            self._idle = not self._has_more(claim)
            return
        else:
            self._unsettled = done = self._run_live(claim, loaded)
            seconds = done.seconds
            self._adapt_batch_size(loaded, done, QUICK_SECONDS)
            self._idle = not (done.returned or self._has_more(claim))
            if self._idle and done.ran == 1:
                self._consumer.reply_ahead(done)
        self._lanes.charge(lane, seconds)
        if lane == "live":
            self._yielding.ran_live()

    def _run_live(self, claim: Claim, loaded: LoadedModel) -> Settlement:
        """Run a live claim, and return its results.

        If each key needs a call of its own, the entries that would wait too long are put back.
        """
        done, finished = Settlement(claim.queue), []
        turn = Turn(loaded, self._shared_state, self._counters, done)
        for entries in batch_groups(loaded, self._fill(claim, loaded), _KEY_OF_ENTRY):
            if done.seconds < _KEYS_SECONDS:
                turn.run([work for entry in entries for work in entry.work])
                finished += [entry.id for entry in entries]
            else:
                done.returned += [entry.id for entry in entries]
        done.finished = finished
        return done

    def _has_more(self, claim: Claim) -> bool:
        """Return whether more work is known to wait.

        If none is, the next settlement finds out, which saves an empty claim.
        """
        return bool(claim.more or self._sliced or self._rolling.batches)

    def _adapt_batch_size(
        self, loaded: LoadedModel, done: Settlement, target_seconds: float
    ) -> None:
        done.quick_items = self._model_cache.adapt_batch_size(
            loaded, done.ran, done.seconds, target_seconds
        )
        self._capacities = {done.queue: done.quick_items}

    def _run_slices(self, sliced: Sliced) -> None:
        """Run one turn of background work. Its entries are finished with their last slice."""
        uid = sliced.queue.partition(":")[0]
        if uid in self._shadow_runner.busy:
            self._shadow_runner.wait()
        loaded = self._model_cache.use(uid)
        if loaded is None:
            self._connected = False
            return
        shrunk = self._yielding.expects_live
        self._unsettled = done = Settlement(sliced.queue)
        turn = Turn(loaded, self._shared_state, self._counters, done)
        for work in self._yielding.slices(sliced, loaded.claim_items):
            turn.run(work)
        self._sliced, done.finished = (sliced, ()) if sliced.left else (None, sliced.entry_ids)
        if shrunk:
            self._capacities = {}
        else:
            # A rolling batch must have its next tick soon.
            seconds = QUICK_SECONDS if self._rolling.batches else BACKGROUND_SECONDS
            self._adapt_batch_size(loaded, done, seconds)
        self._lanes.charge("background", done.seconds)

    def _join(self, claim: Claim, loaded: LoadedModel) -> float:
        """Add a claim's items to their rolling batch, and return the seconds that this took."""
        started = time.monotonic()
        for entry in claim.entries:
            guilty = entry.state.deaths >= _MAX_DEATHS
            self._rolling.join(claim.queue, entry, loaded, _CRASHED if guilty else None)
        return time.monotonic() - started

    def _fill(self, claim: Claim, loaded: LoadedModel) -> list[ClaimedEntry]:
        """Return the claim's entries, with any more that arrive within `max_delay_ms`.

        It stops waiting once the batch is full, other work waits, or an item's deadline is near.
        """
        entries = claim.entries
        if loaded.max_delay_seconds:
            until = entries[0].work[0].since + loaded.max_delay_seconds
            capacity = loaded.claim_items - sum(entry.state.items for entry in entries)
            while capacity > 0 and not self._stopping():
                until = min(until, *(w.deadline - 0.05 for entry in entries for w in entry.work))
                if time.monotonic() >= until:
                    break
                # Redis's own timeouts are too coarse for this.
                time.sleep(_TOP_UP_SECONDS)
                added, full = self._consumer.top_up(claim.queue, capacity)
                entries += added
                capacity = 0 if full else capacity - sum(entry.state.items for entry in added)
            self._consumer.notice_abandoned(claim.queue, entries)
        return entries

    def _run_singly(self, queue: str, entry: ClaimedEntry, loaded: LoadedModel) -> float:
        """Run a dead process's items one at a time, to find the one that killed it.

        Redis is told before each item starts, so a further death counts against that item alone.
        Return the seconds spent.
        """
        started = time.monotonic()
        state = entry.state
        self._unsettled = Settlement(queue)
        for position, work in one_by_one(entry.work, state.position):
            stopping = self._stopping()
            guilty = position == state.position and state.deaths >= _MAX_DEATHS
            self._unsettled.record_progress(entry.id, position, running=not (stopping or guilty))
            if not self._settle() or stopping:
                break
            self._unsettled = Settlement(queue)
            turn = Turn(loaded, self._shared_state, self._counters, self._unsettled)
            if guilty:
                turn.fail(work, work.block.indexes, _CRASHED)
            else:
                turn.run([work])
            # If the next settling has to be repeated, this item's result still counts as done.
            self._unsettled.record_progress(entry.id, position + 1, running=False)
        else:
            self._unsettled.finished = [entry.id]
        return time.monotonic() - started

    def _settle(self) -> bool:
        still_mine = self._unsettled is None or self._consumer.settle(self._unsettled)
        self._unsettled = None
        return still_mine

    def _send_counts(self) -> None:
        if self._counters and time.monotonic() - self._counted_at > _COUNTS_SECONDS:
            self._counted_at = time.monotonic()
            add_counts(self._client, self._counters.take())
