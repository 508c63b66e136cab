"""Records which consumers are alive and what they have loaded, and reports the queues' depths.

A worker's consumer lasts as long as the process that runs its engine. It must renew its lease, or
the sweeper hands its entries to others.
"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import msgspec
import redis

from batchline.store import keys
from batchline.store.scripts import CONSUMER, REPOOL, SURVEY

FORMAT = 1
LEASE_MS = 5000
_REFUSED_SECONDS = 30
_ISOLATED_SECONDS = 3600


class WorkerReport(msgspec.Struct):
    """What a worker says of itself in each heartbeat. `loaded` holds the uids of versions."""

    id: str
    host: str
    pid: int
    pool: str
    device: str
    memory_bytes: int
    takes_work: bool
    loaded: list[str] = []
    # Workers that have one of these in common split that memory's default budget.
    memory_id: str = ""
    gpu_id: str = ""
    # Those of the whole GPU, whoever uses it.
    gpu_used_bytes: int | None = None
    gpu_total_bytes: int | None = None
    # Whether it has loaded what its pool was serving when it started.
    ready: bool = True
    format: int = FORMAT


class QueueDepth(msgspec.Struct):
    """The size of one queue. Items and bytes count both those that wait and those that run."""

    version: str
    lane: str
    pool: str
    items: int
    bytes: int
    oldest_seconds: float


class Membership:
    """Keeps one consumer's record in Redis: its pool, its lease and its loaded versions."""

    def __init__(self, client: redis.Redis, consumer: str) -> None:
        self._client = client
        self.consumer = consumer

    def register(self, pool: str, loaded: Mapping[str, int]) -> None:
        """Join the pool, and hand back anything that this consumer claimed before."""
        self._call("register", pool=pool, loaded=loaded, lease=LEASE_MS)

    def hold(self, loaded: Mapping[str, int]) -> None:
        """Set how many items of each version to claim at once, by uid. 0 means not loaded."""
        self._call("update", loaded=loaded)

    def renew(self, report: WorkerReport) -> None:
        """Extend the lease and store the report. It does nothing if the consumer was removed."""
        self._call("update", lease=LEASE_MS, report=msgspec.json.encode(report).decode())

    def leave(self, died: bool, blamed: Sequence[str] = ()) -> None:
        """Remove the consumer and hand back its entries, as suspects if it `died`.

        If the uids of versions are `blamed`, only their entries become suspects.
        """
        self._call("leave", died=died, blamed=" ".join(blamed) or False)

    def _call(self, action: str, **args: object) -> None:
        CONSUMER.run(self._client, {"action": action, "consumer": self.consumer, **args})


def list_workers(client: redis.Redis) -> list[WorkerReport]:
    return _reports(SURVEY.run(client, {"queues": False})[1])


def survey(client: redis.Redis) -> tuple[list[WorkerReport], list[QueueDepth]]:
    """Return the reports of the live workers, and the depth of every queue."""
    queues, consumers = SURVEY.run(client, {"queues": True})
    depths = [
        QueueDepth(v.decode(), q.decode().split(":")[1], p.decode(), int(n), int(size), age / 1000)
        for q, v, p, n, size, age in queues
    ]
    return _reports(consumers), sorted(depths, key=lambda depth: (depth.version, depth.lane))


def move_queues(client: redis.Redis, uid: str, pool: str) -> None:
    """Offer the items that wait for a version, in every lane, to another pool."""
    queues = [keys.queue_name(uid, lane) for lane in get_args(keys.Lane)]
    REPOOL.run(client, {"queues": queues, "pool": pool})


def isolate(client: redis.Redis, uid: str) -> None:
    """Have workers load a version in a process of its own for a while, since it may kill theirs."""
    client.set(keys.isolated(uid), 1, ex=_ISOLATED_SECONDS)


def is_isolated(client: redis.Redis, uid: str) -> bool:
    return bool(client.exists(keys.isolated(uid)))


def note_refusal(client: redis.Redis, uid: str) -> None:
    """Record that a worker lists a version as loaded only in order to fail its items."""
    client.set(keys.refused(uid), 1, ex=_REFUSED_SECONDS)


def is_refused(client: redis.Redis, uid: str) -> bool:
    return bool(client.exists(keys.refused(uid)))


def _reports(consumers: Any) -> list[WorkerReport]:
    reports = []
    for text, loaded in consumers:
        report = msgspec.json.decode(text, type=WorkerReport)
        report.loaded = [uid.decode() for uid in loaded]
        reports.append(report)
    return sorted(reports, key=lambda report: report.id)
