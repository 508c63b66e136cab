"""Which loaded versions must make way for another."""

from collections.abc import Sequence
from typing import NamedTuple


class CacheEntry(NamedTuple):
    uid: str
    memory_bytes: int
    # False while it loads, and until it has had a turn; else two could evict each other forever.
    evictable: bool


class CacheBudget(NamedTuple):
    memory_bytes: int
    versions: int


def choose_evictions(
    entries: Sequence[CacheEntry], needed: int, budget: CacheBudget
) -> list[str] | None:
    """`entries` has the least recently used first. None means wait and ask again.

    A version larger than the whole budget is allowed in alone.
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
