"""Defines the kinds of claimed work, and how each runs one turn in a slot."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from operator import attrgetter

from batchline.core.errors import WorkerCrashed
from batchline.store.queue.consumer import Claim, ClaimedEntry
from workers.execution.instance import Instance
from workers.generation.batch import RollingBatch
from workers.lifecycle.loaded_model import LoadedModel
from workers.scheduling.batch_sizing import BACKGROUND_SECONDS, QUICK_SECONDS
from workers.scheduling.slots import Slot
from workers.scheduling.turn import Turn, batch_groups, fail_work, one_by_one, refuse
from workers.scheduling.yielding import Sliced, Yielding

_TOP_UP_SECONDS = 0.001
# After this long, a turn starts no further key's batch, so that finished results are delivered.
_KEYS_SECONDS = 0.05
_KEY_OF_ENTRY = attrgetter("state.key")
_MAX_DEATHS = 2
_CRASHED = WorkerCrashed("the model's process died or hung twice while running this item alone")
_COPY_CRASHED = WorkerCrashed("the model's process died or hung while it held this copy")


class Assignment(ABC):
    """Entries of one version that the worker has claimed. They run in one turn, or in several."""

    # Set between turns, while there is more to run. `due` is the policy's `Paused.due`.
    paused = False
    due = False
    # Set until its batch is full, or has waited for `max_delay_ms`.
    filling = False
    # The target length of a turn, if the version's batch size should adapt to this one's.
    target_seconds = 0.0

    def __init__(self, claim: Claim) -> None:
        self.queue = claim.queue
        self.uid, self.lane = claim.queue.split(":")
        self.entries = claim.entries
        # Whether more of its queue waited when it was claimed.
        self.backlog = claim.more

    @abstractmethod
    def run(self, slot: Slot, loaded: LoadedModel, instance: Instance) -> None:
        """Run one turn, and leave its results in the slot."""

    @property
    def has_room(self) -> bool:
        """Return whether more entries may join it between turns."""
        return False

    def held(self) -> Mapping[str, list[str]]:
        """Return the ids of its entries, by queue. Handing back a finished one does nothing."""
        return {self.queue: [entry.id for entry in self.entries]}

    def fill(self, slot: Slot, loaded: LoadedModel) -> None:
        """Claim any more entries that arrive within `max_delay_ms`.

        It stops waiting once the batch is full, the version has other work, or a deadline is near.
        """
        entries = self.entries
        until = entries[0].work[0].since + loaded.max_delay_seconds
        capacity = loaded.claim_items - sum(entry.state.items for entry in entries)
        while capacity > 0 and not slot.stopping():
            until = min(until, *(w.deadline - 0.05 for entry in entries for w in entry.work))
            if time.monotonic() >= until:
                break
            # Redis's own timeouts are too coarse for this.
            time.sleep(_TOP_UP_SECONDS)
            added, full = slot.consumer.top_up(self.queue, capacity)
            entries += added
            capacity = 0 if full else capacity - sum(entry.state.items for entry in added)
        slot.consumer.notice_abandoned(self.queue, entries)
        self.filling = False


class Whole(Assignment):
    """Live or shadow entries, which run at once.

    If each key needs a call of its own, the entries that would wait too long are put back.
    """

    target_seconds = QUICK_SECONDS

    def run(self, slot: Slot, loaded: LoadedModel, instance: Instance) -> None:
        finished: list[str] = []
        done = slot.begin(self.queue)
        done.finished = finished
        turn = Turn(instance, slot, done)
        for entries in batch_groups(instance.version, self.entries, _KEY_OF_ENTRY):
            if done.seconds < _KEYS_SECONDS:
                turn.run([work for entry in entries for work in entry.work])
                finished += [entry.id for entry in entries]
            else:
                done.returned += [entry.id for entry in entries]


class Background(Assignment):
    """Background entries, which run in slices so that live ones can come between."""

    def __init__(self, claim: Claim, yielding: Yielding) -> None:
        super().__init__(claim)
        self._yielding = yielding
        self._sliced: Sliced | None = None

    def run(self, slot: Slot, loaded: LoadedModel, instance: Instance) -> None:
        self._sliced = sliced = self._sliced or Sliced(self.entries)
        self.target_seconds = 0 if self._yielding.expects_live else BACKGROUND_SECONDS
        done = slot.begin(self.queue)
        turn = Turn(instance, slot, done)
        for work in self._yielding.slices(sliced, loaded.claim_items, slot.consumer.live_waits):
            turn.run(work)
        self.paused = bool(sliced.left)
        if not self.paused:
            done.finished = [entry.id for entry in self.entries]


class Suspect(Assignment):
    """An entry that a process died with. Its items run one at a time, to find the one at fault.

    Redis is told before each item starts, so a further death counts against that item alone.
    """

    def run(self, slot: Slot, loaded: LoadedModel, instance: Instance) -> None:
        (entry,) = self.entries
        state, done = entry.state, slot.begin(self.queue)
        if self.lane == "shadow":
            # A copy is not worth two more deaths.
            refuse(done, loaded.name, self.entries, _COPY_CRASHED)
            return
        for position, work in one_by_one(entry.work, state.position):
            stopping = slot.stopping()
            guilty = position == state.position and state.deaths >= _MAX_DEATHS
            done.record_progress(entry.id, position, running=not (stopping or guilty))
            if not slot.settle() or stopping:
                return
            done = slot.begin(self.queue)
            if guilty:
                fail_work(done, loaded.name, work, work.block.indexes, _CRASHED)
            else:
                Turn(instance, slot, done).run([work])
            # If the next settling has to be repeated, this item's result still counts as done.
            done.record_progress(entry.id, position + 1, running=False)
        done.finished = [entry.id]


class Rolling(Assignment):
    """A version's rolling batch, whose turn is one tick. Entries join it between turns.

    It keeps its instance until its last item ends.
    """

    def __init__(self, claim: Claim, loaded: LoadedModel, instance: Instance) -> None:
        super().__init__(claim)
        self.loaded, self.instance = loaded, instance
        self.batch = RollingBatch(instance)
        self.paused = True
        self._joining: list[tuple[str, ClaimedEntry]] = []

    @property
    def has_room(self) -> bool:
        return self.batch.room(self.loaded.version) > len(self._joining)

    def add(self, queue: str, entries: Sequence[ClaimedEntry]) -> None:
        self._joining += [(queue, entry) for entry in entries]

    def run(self, slot: Slot, loaded: LoadedModel, instance: Instance) -> None:
        instance.version = loaded.version
        self.batch.begin_turn(slot)
        while self._joining:
            queue, entry = self._joining[0]
            self.batch.join(queue, entry, _CRASHED if entry.state.deaths >= _MAX_DEATHS else None)
            del self._joining[0]
        if self.batch:
            self.batch.tick()
        self.paused = bool(self.batch)

    def held(self) -> Mapping[str, list[str]]:
        ids: dict[str, dict[str, None]] = {}
        for queue, entry in [*self.batch.entries(), *self._joining]:
            ids.setdefault(queue, {})[entry.id] = None
        return {queue: list(each) for queue, each in ids.items()}
