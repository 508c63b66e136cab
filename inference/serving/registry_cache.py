"""Caches API keys, versions and plans in the process, so that a request makes no SQL query."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection

from batchline.core.errors import BatchlineError, Unavailable
from batchline.store.connection import REDIS_ERRORS
from batchline.store.queue.producer import StaleEpoch
from batchline.store.shared_calls import SharedCalls
from registry.changes import announce_pending
from registry.versions.pipelines import current_plan
from registry.versions.resolve import resolve

logger = logging.getLogger(__name__)

T = TypeVar("T")
# A function that reads the registry, followed by its arguments.
CacheKey = tuple[Any, ...]

_MAX_VALUES = 50_000
_MAX_REFUSALS = 2000
# The epoch announces changes at once. This bounds the harm of an announcement that was lost.
_REFRESH_SECONDS = 30
_SQL_RETRY_SECONDS = 2
# There may be thousands of these, so one query that finds no lost announcement renews them all.
_RENEWED_TOGETHER = (resolve, current_plan)
_RENEWAL: CacheKey = (announce_pending,)
# This bounds the harm of a change that left no announcement, such as a database's failover.
_RENEWABLE_SECONDS = 300


@dataclass(slots=True)
class _CachedValue:
    value: Any
    generation: int
    read_at: float
    renewable_until: float = -math.inf


class RegistryCache:
    """Remembers what a function of the registry returned or raised, until the epoch changes.

    The epoch is a value in Redis that changes whenever the registry does. While the database is
    away, old values are served for up to `BATCHLINE_STALE_SECONDS`.
    """

    def __init__(self, read_epoch: Callable[[], Awaitable[str]]) -> None:
        self.epoch = ""
        self._latest_epoch = read_epoch
        self._epoch_reads = SharedCalls(self._read_epoch)
        # Counts changes of epoch. A value that was read in an earlier generation is out of date.
        self._generation = 0
        self._values: dict[CacheKey, _CachedValue] = {}
        # Kept apart, so that a flood of unknown API keys cannot push out the real ones.
        self._refusals: dict[CacheKey, _CachedValue] = {}
        self._reading: dict[tuple[CacheKey, int], asyncio.Task[_CachedValue]] = {}
        self._threads = ThreadPoolExecutor(2, "registry-cache")
        self._sql_failed_at = -math.inf
        self._stale_seconds: int = settings.BATCHLINE_STALE_SECONDS
        self._refresh_seconds = min(_REFRESH_SECONDS, self._stale_seconds / 4)

    def peek(self, read: Callable[..., T], argument: Hashable) -> T | None:
        """Return what `get` would, or None if that would need a query or would raise."""
        cached = self._values.get((read, argument))
        if cached is None or cached.generation != self._generation:
            return None
        fresh = time.monotonic() - cached.read_at <= self._refresh_seconds
        return cached.value if fresh else None

    async def get(self, read: Callable[..., T], *arguments: Hashable) -> T:
        """Return `read(*arguments)`, as of the last epoch seen. Call `sync` first for the latest.

        Concurrent misses share one query, which runs in a thread.
        """
        key = (read, *arguments)
        cached = self._values.get(key) or self._refusals.get(key)
        renewal = _RENEWAL if cached and time.monotonic() < cached.renewable_until else key
        if renewal is _RENEWAL and 2 * self._refresh_seconds < self._age(cached) < math.inf:
            await asyncio.shield(self._refresh(renewal))
        age = self._age(cached)
        if cached is None or age > 2 * self._refresh_seconds:
            cached = await asyncio.shield(self._refresh(key))
        elif age > self._refresh_seconds:
            self._refresh(renewal)
        if isinstance(cached.value, BatchlineError):
            raise cached.value.bare()
        value: T = cached.value
        return value

    async def sync(self) -> bool:
        """Read the epoch from Redis. Return True if it changed, and False if not or on an error."""
        before = self._generation
        try:
            await self._epoch_reads.ask(None)
        except REDIS_ERRORS:
            return False
        return self._generation != before

    async def confirm(self, epoch: str | None) -> None:
        """Raise `StaleEpoch` if the registry has changed since `epoch`. None needs no check.

        A queue makes this check for each request that it gets. This is for those that reach none.
        """
        if epoch is not None and (await self.sync() or self.epoch != epoch):
            raise StaleEpoch(self.epoch)

    def observe(self, epoch: str) -> None:
        """Take note of an epoch. If it is a new one, every cached value becomes out of date."""
        if epoch != self.epoch:
            self.epoch = epoch
            self._generation += 1

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _read_epoch(self, callers: list[None]) -> list[None]:
        self.observe(await self._latest_epoch())
        return callers

    def _age(self, cached: _CachedValue | None) -> float:
        """Return the seconds since a value was read or renewed, or infinity if it is outdated."""
        if cached is None or cached.generation != self._generation:
            return math.inf
        return time.monotonic() - cached.read_at

    def _refresh(self, key: CacheKey) -> asyncio.Task[_CachedValue]:
        flight = key, self._generation
        if flight not in self._reading:
            task = self._reading[flight] = asyncio.create_task(self._read(*flight))
            task.add_done_callback(lambda _: self._reading.pop(flight))
        return self._reading[flight]

    async def _read(self, key: CacheKey, generation: int) -> _CachedValue:
        started = time.monotonic()
        if started - self._sql_failed_at > _SQL_RETRY_SECONDS:
            try:
                value = await asyncio.wrap_future(self._threads.submit(_query, *key))
            except (OperationalError, InterfaceError) as error:
                logger.warning("the database failed: %s", error)
                self._sql_failed_at = time.monotonic()
            else:
                found = _CachedValue(value, generation, started)
                return self._renew(found) if key is _RENEWAL else self._keep(key, found)
        old = self._values.get(key)
        if old and time.monotonic() - old.read_at <= self._stale_seconds:
            return old
        return _CachedValue(Unavailable("the database cannot be reached"), generation, started)

    def _renew(self, lost: _CachedValue) -> _CachedValue:
        """Renew the values if `announce_pending` found nothing, and otherwise outdate them."""
        self._generation += lost.value
        for cached in self._values.values():
            if lost.read_at < cached.renewable_until and cached.generation == self._generation:
                cached.read_at = max(cached.read_at, lost.read_at)
        return lost

    def _keep(self, key: CacheKey, cached: _CachedValue) -> _CachedValue:
        self._values.pop(key, None)
        self._refusals.pop(key, None)
        refused = isinstance(cached.value, BatchlineError)
        kept, limit = (self._refusals, _MAX_REFUSALS) if refused else (self._values, _MAX_VALUES)
        if len(kept) >= limit:
            del kept[next(iter(kept))]
        if key[0] in _RENEWED_TOGETHER and not refused:
            cached.renewable_until = cached.read_at + _RENEWABLE_SECONDS
        kept[key] = cached
        return cached


def _query(read: Callable[..., object], *arguments: object) -> object:
    reused = connection.connection is not None
    try:
        return read(*arguments)
    except BatchlineError as error:
        return error.bare()
    except (OperationalError, InterfaceError):
        connection.close()
        if not reused:
            raise
    # The server may have restarted since this thread last used its connection.
    return _query(read, *arguments)
