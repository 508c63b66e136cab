"""Claims the stored requests of pipelines, which wait in queues as any others do.

Their consumers are not workers but drivers, which run pipelines in the web processes. The same
leases, hand-back, first-wins results, cancelling and expiry apply. A driver is a consumer only
while it has work.
"""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

import msgspec
import redis
import redis.asyncio

from batchline.store import keys
from batchline.store.membership import LEASE_MS, Membership
from batchline.store.queue.consumer import Claim, ClaimedEntry, Consumer
from batchline.store.queue.settlements import Settlement
from batchline.store.results.stored_requests import StoredHeader
from batchline.store.scripts import CONSUMER

# No worker's pool can have these names.
DRIVERS_POOL = "(pipelines)"
# Has the queues that are left in one Redis when their version's pool has another.
MOVED_POOL = "(moved)"
_LANES = get_args(keys.Lane)


class Pending(NamedTuple):
    """What a driver needs to know about a stored request, beside its entry."""

    header: StoredHeader
    owner: str
    # The entry's items that have a result from an earlier driver.
    done: set[int]


async def requests_wait(client: redis.asyncio.Redis, pool: str) -> bool:
    """Return whether a pool of drivers has an entry that nobody has claimed."""
    return bool(await client.exists(*(keys.ready(pool, lane) for lane in _LANES)))


class PipelineConsumer:
    """Claims and settles entries for one driver. Its calls block; use one thread at a time."""

    def __init__(self, client: redis.Redis, pool: str) -> None:
        self._client = client
        self._pool = pool
        self._consumer = f"driver-{secrets.token_hex(6)}"
        self._membership = Membership(client, self._consumer)
        self._claims = Consumer(client, self._consumer, pool)

    def open(self) -> None:
        self._membership.register(self._pool, {})

    def close(self) -> None:
        """Leave the pool, and hand back the entries that are unfinished."""
        self._claims.close()
        self._membership.leave(died=False)

    def settle(self, settlements: Sequence[Settlement]) -> None:
        for settlement in settlements:
            self._claims.settle(settlement)

    def claim(self, capacities: Mapping[str, int]) -> Claim:
        """Renew the lease and claim. `capacities` changes how many items to take, by uid."""
        args = {"action": "update", "consumer": self._consumer, "lease": LEASE_MS}
        CONSUMER.run(self._client, args | ({"loaded": capacities} if capacities else {}))
        return self._claims.claim(_LANES, None)

    def read(self, entries: Sequence[ClaimedEntry]) -> list[Pending | None]:
        """Return the stored request of each entry, or None where it has expired.

        A stored request never shares an entry with another.
        """
        claimed = [
            [index for work in entry.work for index in work.block.indexes] for entry in entries
        ]
        commands = self._client.pipeline(transaction=False)
        for entry, indexes in zip(entries, claimed, strict=True):
            fields = ["header", "owner", *map(str, indexes)]
            commands.hmget(keys.request(entry.work[0].request), fields)
        return [_pending(*pair) for pair in zip(claimed, commands.execute(), strict=True)]

    def dropped(self, entries: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return those (queue, entry id) pairs whose request was cancelled or is overdue."""
        commands = self._client.pipeline(transaction=False)
        for queue, entry_id in entries:
            commands.hexists(keys.entries(queue), entry_id)
        return [entry for entry, kept in zip(entries, commands.execute(), strict=True) if not kept]


def _pending(indexes: Sequence[int], fields: Any) -> Pending | None:
    header, owner, *results = fields
    if header is None:
        return None
    done = {index for index, result in zip(indexes, results, strict=True) if result}
    return Pending(msgspec.msgpack.decode(header, type=StoredHeader), owner.decode(), done)
