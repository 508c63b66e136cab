"""Holds one version's instances on a worker, and lends each to one turn at a time."""

import threading
import time

from batchline.core.versions import Version
from workers.execution.instance import Instance
from workers.scheduling.policy import BRIEF_SECONDS, Cost, Demand

_UNMEASURED = Cost(0, 1)


class LoadedModel:
    """A version whose items this worker claims. Any thread may call it.

    `cost` is that of its last turn.
    """

    def __init__(self, version: Version, first: Instance) -> None:
        self.name = str(version)
        self.version = version
        self.instances = [first]
        self.max_items = version.max_items
        self.rolling = first.generator is not None
        self.cost = _UNMEASURED
        self.since = time.monotonic()
        self.used_at = 0.0
        # When it last had every instance busy.
        self.needed_at = self.since
        # When to try again, after a further instance has failed to load.
        self.grows_after = 0.0
        self._batches_a_claim = first.batches_a_claim
        self._idle = [first]
        self._lock = threading.Lock()

    @property
    def claim_items(self) -> int:
        """Return how many of the version's items to claim at once."""
        return self.max_items * (self._batches_a_claim if self.max_items > 1 else 1)

    @property
    def max_delay_seconds(self) -> float:
        return self.version.config.batching.max_delay_ms / 1000

    @property
    def demand(self) -> Demand:
        insists = self.version.config.batching.concurrency is not None
        # A rolling batch finishes on its instance, even after an eviction.
        return Demand(max(len(self.instances), 1), self.cost, insists)

    @property
    def runs_inline(self) -> bool:
        """Return whether its turns are brief, and its only instance is in the worker's process."""
        shared = [instance.pid for instance in self.instances] == [None]
        brief = 0 < self.cost.seconds <= BRIEF_SECONDS
        return shared and brief and self.version.config.runtime != "remote"

    @property
    def between_batches(self) -> list[Instance]:
        """Return the idle instances, and that of a rolling batch, which may never be idle."""
        return self.instances if self.rolling else list(self._idle)

    def idle_since(self, moment: float) -> bool:
        """Return whether no turn is running, and none has begun since a `time.monotonic`."""
        return len(self._idle) == len(self.instances) and max(self.used_at, self.since) < moment

    def acquire(self) -> Instance | None:
        """Take the instance that was used last, or return None if all are busy."""
        with self._lock:
            if not self._idle:
                return None
            instance = self._idle.pop()
            if not self._idle:
                self.needed_at = self.used_at
        instance.version, instance.max_items = self.version, self.max_items
        return instance

    def add(self, instance: Instance) -> None:
        with self._lock:
            self.instances = [*self.instances, instance]
            self._idle.insert(0, instance)
            self.needed_at = time.monotonic()

    def release(self, instance: Instance) -> bool:
        """Take an instance back. Return False if it was removed meanwhile, and must be closed."""
        with self._lock:
            if kept := instance in self.instances:
                self._idle.append(instance)
            return kept

    def remove(self, instance: Instance) -> bool:
        """Stop lending an instance. Return True if it was idle, and so must be closed now."""
        with self._lock:
            self.instances = [each for each in self.instances if each is not instance]
            if idle := instance in self._idle:
                self._idle.remove(instance)
            return idle
