"""Keeps a worker's loaded models, loading them on demand and evicting them to fit a budget."""

import gc
import logging
import os
import queue
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

import redis
from django.conf import settings
from django.db import InterfaceError, OperationalError, connection

from batchline.core.errors import BatchlineError, ModelError, Unavailable, printable, summarize
from batchline.core.versions import Version
from batchline.store import membership as store
from batchline.store.connection import REDIS_ERRORS
from registry.artifacts.version_files import local_folder
from registry.models import Artifact, ModelVersion
from workers.execution.executor import BrokenProcess, Executor
from workers.lifecycle.eviction import CacheBudget, CacheEntry, choose_evictions
from workers.lifecycle.inspection.process import inspect_version
from workers.lifecycle.loading import load_version
from workers.scheduling import batch_sizing
from workers.supervision.shared_state import LoadSlot, SharedState

logger = logging.getLogger(__name__)

_FIRST_TURN_SECONDS = 2
# After this many failed loads in a row, a version's items get the error instead of waiting.
_MAX_FAILURES = 3
_REFUSING_SECONDS = 10
_MAX_LOAD_DEATHS = 5


@dataclass
class LoadedModel:
    """A version whose items this worker claims.

    `model` is its executor or, if it cannot be loaded, the error that its items get.
    """

    name: str
    model: Executor | BatchlineError
    memory_bytes: int = 0
    since: float = field(default_factory=time.monotonic)
    used_at: float = 0.0

    @property
    def claim_items(self) -> int:
        """Return how many of the version's items to claim at once."""
        return self.model.max_items * self.model.batches_a_claim if isinstance(self.model, Executor) else 1000

    @property
    def max_delay_seconds(self) -> float:
        if isinstance(self.model, Executor):
            return self.model.version.config.batching.max_delay_ms / 1000
        return 0


@dataclass
class _Load:
    """A load that is waiting or running. `memory_bytes` is set once its memory is reserved."""

    uid: str
    # Given for a version that is not ready yet; any other is read from the registry.
    source: tuple[Version, Artifact] | None
    done: Future[Executor] = field(default_factory=Future)
    memory_bytes: int | None = None


class ModelCache:
    """The versions that one worker has loaded. Any thread may call it.

    Loader threads do the loading, so the engine never waits for a load. The least recently used
    versions are evicted to stay within the budget. Each change is announced to Redis, which gives a
    worker only the entries of versions that it has loaded.

    A failed load is tried again after a pause. After three failures the version's items get the
    error, unless another worker of the pool has it loaded.
    """

    def __init__(
        self,
        client: redis.Redis,
        membership: store.Membership,
        pool: str,
        device: str,
        shared_state: SharedState,
    ) -> None:
        self._client = client
        self._membership = membership
        self._pool = pool
        self._device = device
        self._budget = CacheBudget(
            settings.BATCHLINE_WORKER_MEMORY_BYTES, settings.BATCHLINE_WORKER_MAX_VERSIONS
        )
        self._lock = threading.RLock()
        self._loaded: dict[str, LoadedModel] = {}
        self._loads: dict[str, _Load] = {}
        self._failures: dict[str, tuple[int, float]] = {}
        self._requests: queue.SimpleQueue[_Load] = queue.SimpleQueue()
        for slot in shared_state.loads:
            threading.Thread(target=self._work, args=[slot], name="loader", daemon=True).start()

    def use(self, uid: str) -> LoadedModel | None:
        """Return a loaded version and mark it as just used, or return None if it is not loaded."""
        if loaded := self._loaded.get(uid):
            loaded.used_at = time.monotonic()
        return loaded

    def adapt_batch_size(
        self, loaded: LoadedModel, ran: int, seconds: float, target_seconds: float
    ) -> int:
        """Adapt the batch size to a turn in which `ran` items took `seconds`.

        Return how many items would fit in `target_seconds`, or 0 if that cannot be told
        because the version's items differ in cost.
        """
        model = loaded.model
        if not (ran and isinstance(model, Executor) and model.version.constant_cost):
            return 0
        most = model.version.max_items
        if self._device == "cpu":
            size = batch_sizing.cpu_batch(model.max_items, most, ran, seconds)
            with self._lock:
                if size != model.max_items and self._loaded.get(model.version.uid) is loaded:
                    model.max_items = size
                    self._announce({model.version.uid: loaded.claim_items})
        return batch_sizing.quick_items(most, ran, seconds, target_seconds)

    def want(self, uids: Iterable[str]) -> None:
        """Start loading versions whose items wait. One whose load has just failed is left out."""
        for uid in uids:
            if loaded := self._loaded.get(uid):
                # Redis did not hear that it was loaded.
                self._announce({uid: loaded.claim_items})
            elif uid not in self._loads and self._failures.get(uid, (0, 0))[1] < time.monotonic():
                self.load(uid)

    def load(self, uid: str, source: tuple[Version, Artifact] | None = None) -> Future[Executor]:
        """Start loading a version, and return a future that ends once it is warm.

        A version that is loaded or loading is not loaded again. Give `source` for a version that is
        not ready yet; any other is read from the registry.
        """
        with self._lock:
            loaded = self._loaded.get(uid)
            if loaded and isinstance(loaded.model, Executor):
                warm: Future[Executor] = Future()
                warm.set_result(loaded.model)
                return warm
            if uid not in self._loads:
                self._loads[uid] = _Load(uid, source)
                self._requests.put(self._loads[uid])
            return self._loads[uid].done

    def has_capacity(self, version: Version) -> bool:
        """Return whether a version is loaded, is loading, or would fit without an eviction."""
        with self._lock:
            if version.uid in self._loaded or version.uid in self._loads:
                return True
            needed = version.inspection.memory_bytes
            return choose_evictions(self._cache_entries(), needed, self._budget) == []

    def executors(self) -> dict[str, Executor]:
        """Return the executors of the versions that loaded successfully, by uid."""
        with self._lock:
            return {u: m.model for u, m in self._loaded.items() if isinstance(m.model, Executor)}

    def update(self, version: Version) -> None:
        """Apply an edit of a version's batching, or a new test of it, without loading it again."""
        with self._lock:
            loaded = self._loaded.get(version.uid)
            if loaded and isinstance(loaded.model, Executor):
                loaded.model = Executor(
                    version, loaded.model.runtime, loaded.model.translator, self._device
                )
                self._announce({version.uid: loaded.claim_items})

    def drop(self, uids: Iterable[str]) -> None:
        """Unload these versions, and stop claiming their items. Unknown uids are ignored."""
        with self._lock:
            if dropped := [uid for uid in uids if self._loaded.pop(uid, None)]:
                self._announce(dict.fromkeys(dropped, 0))

    def expire_failures(self) -> None:
        """Drop versions that have given a load error for a while, to try them again."""
        with self._lock:
            before = time.monotonic() - _REFUSING_SECONDS
            broken = self._loaded.keys() - self.executors().keys()
            self.drop([uid for uid in broken if self._loaded[uid].since < before])

    def register(self) -> None:
        """Register this consumer and its versions with Redis, handing back all that it claimed."""
        with self._lock:
            self._membership.register(
                self._pool, {u: m.claim_items for u, m in self._loaded.items()}
            )

    def leave(self) -> None:
        """Remove this consumer from Redis, handing back all that it claimed."""
        self._membership.leave(died=False)

    def _announce(self, changes: dict[str, int]) -> None:
        """Tell Redis how many items of each version to claim at once. 0 means none."""
        # If Redis is away, the engine registers afresh when it is back.
        with suppress(*REDIS_ERRORS):
            self._membership.hold(changes)

    def _work(self, slot: LoadSlot) -> None:
        while True:
            self._serve(self._requests.get(), slot)
            connection.close()

    def _serve(self, load: _Load, slot: LoadSlot) -> None:
        try:
            executor = self._load(load, slot)
        except BrokenProcess as error:
            logger.error("replacing this process: %s", error)
            os._exit(1)
        except BaseException as error:
            slot.deadline = 0
            self._failed(load, error)
            return
        with self._lock:
            self._loaded[load.uid] = loaded = LoadedModel(
                str(executor.version), executor, load.memory_bytes or 0
            )
            self._failures.pop(load.uid, None)
            del self._loads[load.uid]
            self._announce({load.uid: loaded.claim_items})
        logger.info("loaded", extra={"version": loaded.name})
        load.done.set_result(executor)

    def _load(self, load: _Load, slot: LoadSlot) -> Executor:
        version, artifact = load.source or _read(load.uid)
        folder = local_folder(artifact)
        deaths = store.load_deaths(self._client, load.uid)
        if deaths >= _MAX_LOAD_DEATHS:
            raise BatchlineError(f"a worker's process has died {deaths} times while loading it")
        if deaths:
            # It may be what killed the last process, so let it kill one that does not matter.
            inspect_version(version, folder, self._device, lambda: True)
        self._reserve_memory(load, max(version.inspection.memory_bytes, artifact.size))
        slot.uid = load.uid.encode()
        slot.deadline = time.monotonic() + version.config.batching.load_timeout_ms / 1000
        executor = load_version(version, folder, self._device)
        slot.deadline = 0
        if deaths:
            store.forget_load_deaths(self._client, load.uid)
        return executor

    def _reserve_memory(self, load: _Load, needed: int) -> None:
        """Evict versions until `needed` bytes fit. Wait if too few may be evicted yet."""
        while True:
            with self._lock:
                evictions = choose_evictions(self._cache_entries(), needed, self._budget)
                if evictions is not None:
                    load.memory_bytes = needed
                    self.drop(evictions)
                    break
            time.sleep(0.02)
        if evictions:
            gc.collect()

    def _cache_entries(self) -> list[CacheEntry]:
        settled = time.monotonic() - _FIRST_TURN_SECONDS
        by_use = sorted(self._loaded.items(), key=lambda pair: pair[1].used_at or pair[1].since)
        loaded = [
            CacheEntry(u, m.memory_bytes, m.used_at > 0 or m.since < settled) for u, m in by_use
        ]
        coming = [load for load in self._loads.values() if load.memory_bytes is not None]
        return loaded + [CacheEntry(load.uid, load.memory_bytes or 0, False) for load in coming]

    def _failed(self, load: _Load, error: BaseException) -> None:
        """Record a failed load, and when to try again. An outage does not count as a failure."""
        reason = printable(error, 1000) if isinstance(error, BatchlineError) else summarize(error)
        logger.warning("could not load: %s", reason, extra={"uid": load.uid})
        outage = isinstance(
            error, OperationalError | InterfaceError | redis.RedisError | Unavailable
        )
        failure = ModelError(f"the version could not be loaded: {reason}"[:1000])
        with self._lock:
            del self._loads[load.uid]
            if load.source is None:
                failures = self._failures.get(load.uid, (0, 0))[0] + (not outage)
                self._failures[load.uid] = (
                    failures,
                    time.monotonic() + min(0.5 * max(failures, 1), 10),
                )
                if failures >= _MAX_FAILURES and not self._loaded_elsewhere(load.uid):
                    self._loaded[load.uid] = loaded = LoadedModel(load.uid, failure)
                    self._announce({load.uid: loaded.claim_items})
        load.done.set_exception(error if outage else failure)

    def _loaded_elsewhere(self, uid: str) -> bool:
        try:
            return any(
                uid in w.loaded and w.pool == self._pool for w in store.list_workers(self._client)
            )
        except REDIS_ERRORS:
            return True


def _read(uid: str) -> tuple[Version, Artifact]:
    rows = ModelVersion.objects.select_related("model", "artifact")
    row = rows.filter(uid=uid, status=ModelVersion.Status.READY).first()
    if row is None or row.artifact is None:
        raise BatchlineError("it has been deleted")
    return row.snapshot(), row.artifact
