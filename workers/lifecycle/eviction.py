"""Chooses which loaded versions to evict so that another fits."""

from collections.abc import Sequence
from typing import NamedTuple


class CacheEntry(NamedTuple):
    """A version that is loaded or loading, as the eviction policy sees it."""

    uid: str
    memory_bytes: int
    # False while it loads and until its first turn, or two versions could evict each other forever.
    evictable: bool


class CacheBudget(NamedTuple):
    """The most memory, and the most versions, that a worker's model cache may hold."""

    memory_bytes: int
    versions: int


def choose_evictions(
    entries: Sequence[CacheEntry], needed: int, budget: CacheBudget
) -> list[str] | None:
    """Return the uids to evict so that a version of `needed` bytes fits the budget.

    `entries` has the least recently used first. None means that too few are evictable yet, so the
    caller should wait and ask again. A version larger than the whole budget is allowed in alone.
    """
    memory, count = sum(entry.memory_bytes for entry in entries) + needed, len(entries) + 1
    candidates = (entry for entry in entries if entry.evictable)
    evicted = []
    while count > 1 and (memory > budget.memory_bytes or count > budget.versions):
        entry = next(candidates, None)
        if entry is None:
            return None
        evicted.append(entry.uid)
        memory, count = memory - entry.memory_bytes, count - 1
    return evicted
