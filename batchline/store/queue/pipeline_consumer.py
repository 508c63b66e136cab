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

from batchline.core.data.items import Block, without
from batchline.store import keys
from batchline.store.membership import LEASE_MS, Membership
from batchline.store.queue.consumer import Claim, ClaimedEntry, Consumer, EntryState
from batchline.store.queue.settlements import Settlement, Work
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
    # Its first part in the entry, and its items there that no earlier driver has answered.
    work: Work
    blocks: list[Block]


class Claimed(NamedTuple):
    """Names a stored request in a claimed entry, which it may share with others."""

    queue: str
    entry_id: str
    request: str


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

    def read(self, entries: Sequence[ClaimedEntry]) -> list[list[Pending]]:
        """Return the stored requests of each entry, except those that are closed or expired."""
        claimed: dict[tuple[int, str], list[Work]] = {}
        for at, entry in enumerate(entries):
            for work in entry.work:
                if not (work.reply or work.abandoned):
                    claimed.setdefault((at, work.request), []).append(work)
        commands = self._client.pipeline(transaction=False)
        for (_, request), own in claimed.items():
            commands.hmget(keys.request(request), ["header", "owner", *map(str, _indexes(own))])
        found: list[list[Pending]] = [[] for _ in entries]
        for ((at, _), own), fields in zip(claimed.items(), commands.execute(), strict=True):
            if fields[0] is not None:
                found[at].append(_pending(own, fields))
        return found

    def closed(self, requests: Sequence[Claimed]) -> list[Claimed]:
        """Return those that were cancelled or are overdue, and so have left their entries."""
        commands = self._client.pipeline(transaction=False)
        for each in requests:
            commands.hget(keys.entries(each.queue), each.entry_id)
        return [
            each
            for each, state in zip(requests, commands.execute(), strict=True)
            if not state or each.request in msgspec.json.decode(state, type=EntryState).abandoned
        ]


def _indexes(claimed: Sequence[Work]) -> list[int]:
    return [index for work in claimed for index in work.block.indexes]


def _pending(claimed: Sequence[Work], fields: Any) -> Pending:
    header, owner, *results = fields
    done = {index for index, result in zip(_indexes(claimed), results, strict=True) if result}
    blocks = without([work.block for work in claimed], done)
    header = msgspec.msgpack.decode(header, type=StoredHeader)
    return Pending(header, owner.decode(), claimed[0], blocks)
