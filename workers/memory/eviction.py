"""Chooses which loaded versions to evict, so that the rest fit the host's and the GPU's budgets."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Memory(NamedTuple):
    """Bytes on the host and on the worker's GPU, which are never added to each other."""

    host: int = 0
    device: int = 0

    def fits(self, budget: "Memory") -> bool:
        return self.host <= budget.host and self.device <= budget.device


def total(amounts: Iterable[Memory]) -> Memory:
    return Memory(*map(sum, zip(*amounts, strict=True)))


class CacheEntry(NamedTuple):
    """A version that is loaded, loading or about to load, as the eviction policy sees it."""

    uid: str
    memory: Memory
    # False while it loads and until its first turn, or two versions could evict each other forever.
    evictable: bool


class Evictions(NamedTuple):
    """The versions to evict, and whether the rest then fit."""

    uids: list[str]
    enough: bool


def choose_evictions(entries: Sequence[CacheEntry], budget: Memory, max_versions: int) -> Evictions:
    """Return what to evict from `entries`, which has the least recently used first.

    A version is evicted only if it holds some of what is short. One that is larger than a whole
    budget may stay, as the only one on that budget.
    """
    limits = (*budget, max_versions)
    shares = [(*entry.memory, 1) for entry in entries]
    kinds = range(len(limits))
    used = [sum(share[kind] for share in shares) for kind in kinds]
    users = [sum(share[kind] > 0 for share in shares) for kind in kinds]

    def short() -> list[int]:
        return [kind for kind in kinds if used[kind] > limits[kind] and users[kind] > 1]

    evicted = []
    for entry, share in zip(entries, shares, strict=True):
        if entry.evictable and any(share[kind] for kind in short()):
            evicted.append(entry.uid)
            for kind in kinds:
                used[kind] -= share[kind]
                users[kind] -= share[kind] > 0
    return Evictions(evicted, not short())
