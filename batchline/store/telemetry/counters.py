"""Gathers each version's counts in a process, and sums them in Redis."""

from collections import Counter, defaultdict

import redis

from batchline.store import keys
from batchline.store.scripts import COUNT


class Counters:
    """Buffers one thread's counts until they are sent. A killed process loses the unsent ones."""

    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def of(self, version: str) -> Counter[str]:
        return self._counts[version]

    def take(self) -> dict[str, Counter[str]]:
        counts, self._counts = self._counts, defaultdict(Counter)
        return counts


def add_counts(client: redis.Redis, counts: dict[str, Counter[str]]) -> None:
    if counts:
        COUNT.run(client, {version: dict(fields) for version, fields in counts.items()})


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
