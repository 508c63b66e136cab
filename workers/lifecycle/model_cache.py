"""Keeps a worker's loaded models, loading them on demand and evicting them to fit a budget."""

import gc
import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import redis
from django.conf import settings
from django.db import InterfaceError, OperationalError

from batchline.core.errors import BatchlineError, ModelError, Unavailable, printable, summarize
from batchline.core.versions import Version
from batchline.store import membership as store
from batchline.store.connection import REDIS_ERRORS
from registry.artifacts.version_files import local_folder
from registry.models import Artifact, ModelVersion
from workers.environments.environment import Environment
from workers.execution.instance import Instance
from workers.lifecycle.instances import instance_counts, may_share_process, start_instance
from workers.lifecycle.loaded_model import LoadedModel
from workers.lifecycle.loaders import Loaders
from workers.lifecycle.preparation import load_checked
from workers.memory.eviction import CacheEntry, Evictions, Memory, choose_evictions, total
from workers.memory.ledger import Ledger
from workers.scheduling import batch_sizing
from workers.supervision.shared_state import Deadline, SharedState

logger = logging.getLogger(__name__)

_FIRST_TURN_SECONDS = 2
# After this many failed loads in a row, a version's items get the error instead of waiting.
_MAX_FAILURES = 3
_REFUSING_SECONDS = 10
_REFUSED_ITEMS = 1000
# An instance that a backlog called for is closed when it has not been needed for this long.
_SPARE_SECONDS = 60
# When loaded versions have grown past the budget, those unused for this long are evicted.
_IDLE_SECONDS = 10


@dataclass
class _Load:
    """A load of an instance that is waiting or running.

    `memory` is set once its memory is reserved. `beside` is set if the version is loaded.
    """

    uid: str
    # Given for a version that is not ready yet; any other is read from the registry.
    source: tuple[Version, Artifact] | None = None
    beside: LoadedModel | None = None
    memory: Memory | None = None
    done: Future[None] = field(default_factory=Future)


class ModelCache:
    """The versions that one worker has loaded. Any thread may call it.

    Loader threads do the loading, so the engine never waits for a load. The least recently used
    versions are evicted to stay within the budgets, and a model process that leaks is replaced.
    Each change is announced to Redis, which gives a worker only the entries of versions that it has
    loaded.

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
        worker = membership.consumer.rpartition(".")[0]
        self._ledger = Ledger(worker, device, shared_state.memory)
        self._lock = threading.RLock()
        self._loaded: dict[str, LoadedModel] = {}
        self._loads: dict[str, _Load] = {}
        # Loads of further instances.
        self._growing: list[_Load] = []
        # How often each version has failed to load, and when to try again.
        self._failures: dict[str, tuple[int, float]] = {}
        # The error that a version's items get, and since when.
        self._refusals: dict[str, tuple[BatchlineError, float]] = {}
        # The files that a loaded version's further instances come from.
        self._artifacts: dict[str, Artifact] = {}
        self._loaders = Loaders(shared_state.loads)

    def use(self, uid: str) -> LoadedModel | BatchlineError | None:
        """Return a loaded version, marked as just used, or the error for its items, or None."""
        if loaded := self._loaded.get(uid):
            loaded.used_at = time.monotonic()
            return loaded
        return self._refusals.get(uid, (None,))[0]

    def release(self, loaded: LoadedModel, instance: Instance) -> None:
        """Take back an instance after a turn."""
        if instance.pid and self._ledger.leaking([instance]):
            self.discard(loaded, instance)
        if not loaded.release(instance):
            self._ledger.close(instance)

    def discard(self, loaded: LoadedModel, instance: Instance) -> None:
        """Remove an instance. A version that has no other is loaded again when its items wait."""
        with self._lock:
            idle = loaded.remove(instance)
            if not loaded.instances and self._loaded.get(loaded.version.uid) is loaded:
                self._unload([loaded.version.uid])
        if idle:
            self._ledger.close(instance)

    def adapt_batch_size(
        self, loaded: LoadedModel, ran: int, seconds: float, target_seconds: float
    ) -> int:
        """Adapt the batch size to a turn in which `ran` items took `seconds`.

        Return how many items would fit in `target_seconds`, or 0 if that cannot be told
        because the version's items differ in cost.
        """
        version = loaded.version
        if not version.constant_cost:
            return 0
        if self._device == "cpu":
            size = batch_sizing.cpu_batch(loaded.max_items, version.max_items, ran, seconds)
            if size != loaded.max_items:
                with self._lock:
                    if self._loaded.get(version.uid) is loaded and loaded.version is version:
                        loaded.max_items = size
                        self._announce({version.uid: loaded.claim_items})
        return batch_sizing.quick_items(version.max_items, ran, seconds, target_seconds)

    def want(self, uids: Iterable[str]) -> None:
        """Start loading versions whose items wait. One whose load has just failed is left out."""
        for uid in uids:
            if uid in self._loaded or uid in self._refusals:
                # Redis did not hear that it was loaded.
                self.announce_again(uid)
            elif uid not in self._loads and self._may_retry(uid):
                self.load(uid)

    def announce_again(self, uid: str) -> None:
        """Tell Redis whether a version is loaded, in case it missed the last change."""
        with self._lock:
            self._announce({uid: self._claim_sizes().get(uid, 0)})

    def load(self, uid: str, source: tuple[Version, Artifact] | None = None) -> Future[None]:
        """Start loading a version, and return a future that ends once it is warm.

        A version that is loaded or loading is not loaded again. Give `source` for a version that is
        not ready yet; any other is read from the registry.
        """
        with self._lock:
            if uid in self._loaded:
                warm: Future[None] = Future()
                warm.set_result(None)
                return warm
            if uid not in self._loads:
                self._loads[uid] = _Load(uid, source)
                self._loaders.submit(partial(self._load_first, self._loads[uid]))
            return self._loads[uid].done

    def grow(self, loaded: LoadedModel) -> None:
        """Start one more instance of a version with a backlog, if it may have one."""
        _, most = instance_counts(loaded.version, self._device)
        if len(loaded.instances) < most:
            self._grow_to(loaded, len(loaded.instances) + 1)

    def has_capacity(self, version: Version) -> bool:
        """Return whether a version is loaded, is loading, or would fit without an eviction."""
        with self._lock:
            if version.uid in self._loaded or version.uid in self._loads:
                return True
            needed = self._ledger.expect(version, 0, may_share_process(version, self._device, True))
            return self._evictions(needed, self._ledger.limit) == ([], True)

    def make_room(self, version: Version, artifact: Artifact) -> None:
        """Evict versions, if the host or the GPU has too little free to inspect a new one."""
        self._ledger.refresh()
        # Its size is not known yet, and the inspection may load the library's own copy too.
        needed = self._ledger.expect(version, 2 * artifact.size, shared=False)
        with self._lock:
            uids, _ = self._evictions(needed, self._ledger.available)
        self.drop(_logged(uids))

    def can_spare(self, held: Memory) -> bool:
        """Return whether background work may hold this much, evicting idle versions if need be.

        Loads do not wait for such work. It must end when it no longer fits.
        """
        self._ledger.refresh()
        limit = self._ledger.limit_beside(held)
        with self._lock:
            entries = self._idle_entries()
            if not total(each.memory for each in entries if not each.evictable).fits(limit):
                return False
            # With this entry, not even a last version may exceed the limit.
            entries.append(CacheEntry("", Memory(*map(bool, held)), False))
        self.drop(_logged(choose_evictions(entries, limit, len(entries)).uids))
        return True

    def versions(self) -> dict[str, Version]:
        """Return the loaded versions, by uid."""
        with self._lock:
            return {uid: loaded.version for uid, loaded in self._loaded.items()}

    def update(self, version: Version) -> None:
        """Apply an edit of a version's batching, or a new test of it, without loading it again."""
        with self._lock:
            if loaded := self._loaded.get(version.uid):
                loaded.version, loaded.max_items = version, version.max_items
                self._announce({version.uid: loaded.claim_items})
        if loaded:
            self._resize(loaded)

    def drop(self, uids: Iterable[str]) -> None:
        """Unload these versions, and stop claiming their items. Unknown uids are ignored."""
        with self._lock:
            idle = self._unload(uids)
        for instance in idle:
            self._ledger.close(instance)

    def tidy(self) -> None:
        """Remove dead, leaking and spare instances, replace missing ones, and end old refusals.

        Evict idle versions if others have grown into their room.
        """
        with self._lock:
            before = time.monotonic() - _REFUSING_SECONDS
            self._unload([uid for uid, (_, since) in self._refusals.items() if since < before])
            models = list(self._loaded.values())
        leaking = self._ledger.leaking(each for m in models for each in m.between_batches)
        for loaded in models:
            for instance in loaded.instances:
                if not instance.alive or instance in leaking:
                    self.discard(loaded, instance)
        self._ledger.refresh()
        with self._lock:
            entries = [] if self._committed().fits(self._ledger.limit) else self._idle_entries()
        self.drop(_logged(choose_evictions(entries, self._ledger.limit, len(entries)).uids))
        for loaded in models:
            self._resize(loaded)

    def register(self) -> None:
        """Register this consumer and its versions with Redis, handing back all that it claimed."""
        with self._lock:
            self._membership.register(self._pool, self._claim_sizes())

    def leave(self) -> None:
        """Remove this consumer from Redis, handing back all that it claimed."""
        self._membership.leave(died=False)

    def _claim_sizes(self) -> dict[str, int]:
        sizes = {uid: loaded.claim_items for uid, loaded in self._loaded.items()}
        return dict.fromkeys(self._refusals, _REFUSED_ITEMS) | sizes

    def _announce(self, changes: dict[str, int]) -> None:
        """Tell Redis how many items of each version to claim at once. 0 means none."""
        # If Redis is away, the engine registers afresh when it is back.
        with suppress(*REDIS_ERRORS):
            self._membership.hold(changes)

    def _unload(self, uids: Iterable[str]) -> list[Instance]:
        """Forget versions, and return their idle instances for the caller to close."""
        idle, dropped = [], []
        for uid in uids:
            refusal, loaded = self._refusals.pop(uid, None), self._loaded.pop(uid, None)
            if loaded:
                del self._artifacts[uid]
                idle += [instance for instance in loaded.instances if loaded.remove(instance)]
            if loaded or refusal:
                dropped.append(uid)
        if dropped:
            self._announce(dict.fromkeys(dropped, 0))
        return idle

    def _may_retry(self, uid: str) -> bool:
        return self._failures.get(uid, (0, 0))[1] < time.monotonic()

    def _resize(self, loaded: LoadedModel) -> None:
        """Bring the number of a version's instances within what its config asks for."""
        fewest, most = instance_counts(loaded.version, self._device)
        spare = time.monotonic() - loaded.needed_at > _SPARE_SECONDS
        keep = max(len(loaded.instances) - spare, fewest)
        for instance in loaded.instances[min(keep, most) :]:
            self.discard(loaded, instance)
        if len(loaded.instances) < fewest:
            self._grow_to(loaded, fewest)

    def _grow_to(self, loaded: LoadedModel, count: int) -> list[_Load]:
        """Start loading further instances, as far as they fit without an eviction."""
        uid, started = loaded.version.uid, []
        with self._lock:
            if self._loaded.get(uid) is not loaded or time.monotonic() < loaded.grows_after:
                return []
            artifact = self._artifacts[uid]
            coming = sum(load.beside is loaded for load in self._growing)
            shared = may_share_process(loaded.version, self._device, first=False)
            needed = self._ledger.expect(loaded.version, artifact.size, shared)
            for _ in range(count - len(loaded.instances) - coming):
                if not total([self._committed(), needed]).fits(self._ledger.limit):
                    break
                started.append(load := _Load(uid, (loaded.version, artifact), loaded, needed))
                self._growing.append(load)
                self._loaders.submit(partial(self._load_further, load))
        return started

    def _load_first(self, load: _Load, deadline: Deadline) -> None:
        try:
            version, artifact = load.source or _read(load.uid)
            instance = self._start(load, version, artifact, deadline)
        except BaseException as error:
            self._failed(load, error)
            return
        loaded = LoadedModel(version, instance)
        with self._lock:
            self._loaded[load.uid], self._artifacts[load.uid] = loaded, artifact
            self._failures.pop(load.uid, None)
            self._refusals.pop(load.uid, None)
            del self._loads[load.uid]
            self._announce({load.uid: loaded.claim_items})
        logger.info("loaded", extra={"version": loaded.name, "uid": load.uid})
        further = self._grow_to(loaded, instance_counts(version, self._device)[0])
        _after_all([each.done for each in further], load.done)

    def _load_further(self, load: _Load, deadline: Deadline) -> None:
        assert load.source
        assert load.beside
        loaded, instance = load.beside, None
        try:
            instance = self._start(load, *load.source, deadline)
        except BaseException as error:
            logger.warning("could not start another instance: %s", error, extra={"uid": load.uid})
            loaded.grows_after = time.monotonic() + _SPARE_SECONDS
        with self._lock:
            self._growing.remove(load)
            if kept := instance and self._loaded.get(load.uid) is loaded:
                loaded.add(instance)
                # This wakes the engine, which may have passed over the version's items.
                self._announce({load.uid: loaded.claim_items})
        if instance and not kept:
            self._ledger.close(instance)
        load.done.set_result(None)

    def _start(
        self, load: _Load, version: Version, artifact: Artifact, deadline: Deadline
    ) -> Instance:
        folder, device = local_folder(artifact), self._device
        # One that may have killed the worker's last process must not get the chance again.
        may_share = may_share_process(version, device, not load.beside) and not store.is_isolated(
            self._client, version.uid
        )

        def start(environment: Environment | None) -> Instance:
            shared = may_share and environment is None
            # Only now, since building the environment may have taken long, or failed.
            if load.memory is None:
                self._reserve_memory(load, self._ledger.expect(version, artifact.size, shared))
            if shared:
                deadline.set(version.uid, version.config.batching.load_timeout_ms / 1000)
            try:
                return start_instance(version, folder, device, environment, shared)
            finally:
                deadline.at = 0

        instance = load_checked(version, folder, device, start, deadline)
        self._ledger.open(instance, artifact.size)
        return instance

    def _reserve_memory(self, load: _Load, needed: Memory) -> None:
        """Evict versions until `needed` fits, and wait until they have given their memory back."""
        self._ledger.refresh(share_out=True)
        while True:
            with self._lock:
                evictions = self._evictions(needed, self._ledger.limit)
                if evictions.enough:
                    load.memory = needed
                    idle = self._unload(_logged(evictions.uids))
                    break
            time.sleep(0.02)
        while idle:
            self._ledger.close(idle.pop())
        if evictions.uids:
            gc.collect()
        while self._awaits_ending():
            time.sleep(0.02)

    def _awaits_ending(self) -> bool:
        """Return whether a load needs the memory of removed instances that still run a turn."""
        with self._lock:
            kept = [each for loaded in self._loaded.values() for each in loaded.instances]
            return self._ledger.has_others(kept) and not self._committed().fits(self._ledger.limit)

    def _committed(self) -> Memory:
        """Return what instances hold, and what is reserved for those that are loading."""
        loads = (*self._loads.values(), *self._growing)
        return total([self._ledger.charge(), *(load.memory for load in loads if load.memory)])

    def _evictions(self, needed: Memory, limit: Memory) -> Evictions:
        few = len(self._loaded) + len(self._loads) < settings.BATCHLINE_WORKER_MAX_VERSIONS
        if few and total([self._committed(), needed]).fits(limit):
            return Evictions([], True)
        entries = [*self._entries(), CacheEntry("", needed, False)]
        return choose_evictions(entries, limit, settings.BATCHLINE_WORKER_MAX_VERSIONS)

    def _entries(self) -> list[CacheEntry]:
        """Return the loaded versions, least recently used first, and then the loading ones."""
        settled, entries = time.monotonic() - _FIRST_TURN_SECONDS, []
        for uid, m in sorted(self._loaded.items(), key=lambda p: p[1].used_at or p[1].since):
            further = (load.memory for load in self._growing if load.memory and load.beside is m)
            memory = total([self._ledger.charge(m.instances), *further])
            entries.append(CacheEntry(uid, memory, m.used_at > 0 or m.since < settled))
        coming = self._loads.values()
        return entries + [
            CacheEntry(load.uid, load.memory, False) for load in coming if load.memory
        ]

    def _idle_entries(self) -> list[CacheEntry]:
        """Return the entries, of which only versions that have lately been idle may be evicted."""
        before = time.monotonic() - _IDLE_SECONDS
        idle = {m.version.uid for m in self._loaded.values() if m.idle_since(before)}
        return [entry._replace(evictable=entry.uid in idle) for entry in self._entries()]

    def _failed(self, load: _Load, error: BaseException) -> None:
        """Record a failed load, and when to try again. An outage does not count as a failure."""
        reason = printable(error, 1000) if isinstance(error, BatchlineError) else summarize(error)
        cause = error.__cause__ if isinstance(error, BatchlineError) else error
        logger.warning("could not load: %s", reason, extra={"uid": load.uid}, exc_info=cause)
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
                    self._refusals[load.uid] = failure, time.monotonic()
                    with suppress(*REDIS_ERRORS):
                        store.note_refusal(self._client, load.uid)
                    self._announce({load.uid: _REFUSED_ITEMS})
        load.done.set_exception(error if outage else failure)

    def _loaded_elsewhere(self, uid: str) -> bool:
        try:
            return any(
                uid in w.loaded and w.pool == self._pool for w in store.list_workers(self._client)
            )
        except REDIS_ERRORS:
            return True


def _logged(evicted: list[str]) -> list[str]:
    for uid in evicted:
        logger.info("evicted to make room", extra={"uid": uid})
    return evicted


def _after_all(futures: list[Future[None]], last: Future[None]) -> None:
    """End `last` once all the others have ended, without holding a thread."""
    if futures:
        futures.pop().add_done_callback(lambda _: _after_all(futures, last))
    else:
        last.set_result(None)


def _read(uid: str) -> tuple[Version, Artifact]:
    rows = ModelVersion.objects.select_related("model", "artifact")
    row = rows.filter(uid=uid, status=ModelVersion.Status.READY).first()
    if row is None or row.artifact is None:
        raise BatchlineError("it has been deleted")
    return row.snapshot(), row.artifact
