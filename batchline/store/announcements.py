"""Records which web processes and workers run, with each one's release and formats.

Every release must be able to read an announcement, so its key stays and its fields only grow.
"""

from typing import Any

import msgspec
import redis

from batchline.store import keys
from batchline.store.scripts import Script

LEASE_MS = 10_000
_ANNOUNCE = Script("announce")


class Spoken(msgspec.Struct, frozen=True):
    """The highest number of a format that a process reads, and the one that it writes."""

    reads: int
    writes: int


class Announcement(msgspec.Struct):
    """What a running process says of itself. `role` is "web process" or "worker"."""

    id: str
    role: str
    host: str
    pid: int
    release: str
    formats: dict[str, Spoken]

    def __str__(self) -> str:
        return f"a {self.role} of batchline {self.release} (pid {self.pid} on {self.host})"


def announce(client: redis.Redis, own: Announcement) -> list[Announcement]:
    """Store or renew an announcement, and return those of all running processes."""
    return _decoded(_ANNOUNCE.run(client, {"own": _encoded(own), "lease": LEASE_MS}))


def withdraw(client: redis.Redis, own: Announcement) -> None:
    client.zrem(keys.PROCESSES, _encoded(own))


def list_processes(client: redis.Redis) -> list[Announcement]:
    seconds, microseconds = client.time()
    now = seconds * 1000 + microseconds // 1000
    return _decoded(client.zrangebyscore(keys.PROCESSES, now, "+inf"))


def _encoded(own: Announcement) -> str:
    return msgspec.json.encode(own).decode()


def _decoded(texts: Any) -> list[Announcement]:
    found = [msgspec.json.decode(text, type=Announcement) for text in texts]
    return sorted(found, key=lambda each: (each.role, each.host, each.pid))
