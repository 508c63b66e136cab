"""Gathers each version's counts in a process, and sums them in Redis."""

import time
from collections import Counter, defaultdict
from itertools import islice

import redis

from batchline.store import keys
from batchline.store.scripts import COUNT

# Sending a version's counts costs as much as a small request, so many versions take turns.
_VERSIONS_AT_ONCE = 16
_ROUND_SECONDS = 10
_FIELDS_AT_ONCE = 400


class Counters:
    """Buffers one thread's counts until they are sent. A killed process loses the unsent ones."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._taken_at = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def of(self, version: str) -> Counter[str]:
        return self._counts[version]

    def take(self, everything: bool = False) -> dict[str, Counter[str]]:
        """Remove and return the counts of the versions that have waited longest.

        That is all of them if they are few, and otherwise enough for none to wait much over
        `_ROUND_SECONDS`.
        """
        last, self._taken_at = self._taken_at, time.monotonic()
        share = 1 if everything else (self._taken_at - last) / _ROUND_SECONDS
        most = max(int(len(self._counts) * share), _VERSIONS_AT_ONCE)
        return {version: self._counts.pop(version) for version in list(islice(self._counts, most))}


def add_counts(client: redis.Redis, counts: dict[str, Counter[str]]) -> None:
    """Add to the totals, in calls that are too small to hold up Redis's other callers."""
    some: dict[str, Counter[str]] = {}
    for version, fields in counts.items():
        if some and sum(map(len, some.values())) + len(fields) > _FIELDS_AT_ONCE:
            COUNT.run(client, some)
            some = {}
        some[version] = fields
    if some:
        COUNT.run(client, some)


def read_counts(client: redis.Redis, only: str | None = None) -> dict[str, Counter[str]]:
    """Return the totals by `model@number`, of every version or `only` one."""
    members: set[bytes] = {only.encode()} if only else client.smembers(keys.COUNTED)  # type: ignore[assignment]
    versions = sorted(member.decode() for member in members)
    pipeline = client.pipeline(transaction=False)
    for version in versions:
        pipeline.hgetall(keys.counters(version))
    totals = {}
    for version, fields in zip(versions, pipeline.execute(), strict=True):
        if fields:
            totals[version] = Counter({name.decode(): int(n) for name, n in fields.items()})
        else:
            client.srem(keys.COUNTED, version)
    return totals
