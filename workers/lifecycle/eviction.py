"""Which loaded versions must make way for another."""

from collections.abc import Sequence
from typing import NamedTuple


class Tenant(NamedTuple):
    uid: str
    memory_bytes: int
    # False while it loads, and until it has had a turn; else two could evict each other forever.
    evictable: bool


class Budget(NamedTuple):
    memory_bytes: int
    versions: int


def choose_evictions(tenants: Sequence[Tenant], needed: int, budget: Budget) -> list[str] | None:
    """`tenants` has the least recently used first. None means wait and ask again.

    A version larger than the whole budget is allowed in alone.
    """
    memory, count = sum(tenant.memory_bytes for tenant in tenants) + needed, len(tenants) + 1
    candidates = (tenant for tenant in tenants if tenant.evictable)
    evicted = []
    while count > 1 and (memory > budget.memory_bytes or count > budget.versions):
        tenant = next(candidates, None)
        if tenant is None:
            return None
        evicted.append(tenant.uid)
        memory, count = memory - tenant.memory_bytes, count - 1
    return evicted
