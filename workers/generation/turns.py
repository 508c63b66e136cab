"""Shares a worker's time between its rolling batches and its other versions."""

import time
from collections.abc import Callable

from batchline.core.errors import BatchlineError
from batchline.store.queue.consumer import ClaimedEntry
from workers.execution.executor import Executor
from workers.generation.batch import EngineServices, RollingBatch
from workers.generation.generator import Generator
from workers.generation.runtime import Rolling
from workers.lifecycle.model_cache import LoadedModel, ModelCache
from workers.runtimes.base import BuiltIn

# The longest run of ticks before the engine claims again.
_MAX_OWED_SECONDS = 0.25
# How long items that are already waiting may keep joining a new batch before its first tick.
_JOINING_SECONDS = 0.05


class RollingTurns:
    """A worker's rolling batches, one for each version that is generating.

    While other versions have work too, all rolling batches together get half of the time.
    """

    def __init__(
        self, model_cache: ModelCache, services: EngineServices, stopping: Callable[[], bool]
    ) -> None:
        # Those that hold items.
        self.batches: dict[Generator, RollingBatch] = {}
        self._model_cache = model_cache
        self._services = services
        self._stopping = stopping
        self._owed = 0.0
        self._paused_at = 0.0

    def full(self) -> list[str]:
        """Return the uids of versions whose batch is full, so that the engine claims no more."""
        return [batch.version.uid for batch in self.batches.values() if not batch.has_capacity]

    def takes(self, loaded: LoadedModel) -> bool:
        """Return whether this version's items run in a rolling batch."""
        model = loaded.model
        rolls = isinstance(model, Executor) and model.version.inspection.rolling
        return rolls and _generator_of(loaded) is not None

    def join(
        self, queue: str, entry: ClaimedEntry, loaded: LoadedModel, refusal: BatchlineError | None
    ) -> None:
        """Add an entry's item to its version's rolling batch, starting one if there is none."""
        generator = _generator_of(loaded)
        assert generator is not None
        assert isinstance(loaded.model, Executor)
        if not self.batches:
            self._owed, self._paused_at = -_JOINING_SECONDS, time.monotonic()
        if generator not in self.batches:
            self.batches[generator] = RollingBatch(loaded.model.version, generator, self._services)
        self.batches[generator].follow(loaded.model.version)
        self.batches[generator].join(queue, entry, refusal)

    def advance(self, idle: bool) -> None:
        """Tick once if the engine is `idle`, and otherwise for as long as other work has run."""
        now = time.monotonic()
        self._owed = 1e-9 if idle else min(self._owed + now - self._paused_at, _MAX_OWED_SECONDS)
        while self._owed > 0 and self.batches and not self._stopping():
            for generator, batch in list(self.batches.items()):
                if batch:
                    self._model_cache.use(batch.version.uid)
                    batch.tick()
                if not batch:
                    del self.batches[generator]
            self._owed -= time.monotonic() - now
            now = time.monotonic()
        self._paused_at = now

    def clear(self) -> None:
        """Forget every item. The caller hands their entries back."""
        for batch in self.batches.values():
            batch.clear()
        self.batches.clear()
        self._services.streams.close()


def _generator_of(loaded: LoadedModel) -> Generator | None:
    runtime = loaded.model.runtime if isinstance(loaded.model, Executor) else None
    generating = runtime.generating if isinstance(runtime, BuiltIn) else None
    return generating.generator if isinstance(generating, Rolling) else None
