"""Finds the stored requests that have ended and whose callers asked for a callback."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import redis

from batchline.store.scripts import Script

_CALLBACKS = Script("callbacks")
_LEASE_MS = 10_000
_AT_ONCE = 50


class Ended(NamedTuple):
    """A stored request that has ended, with what its callback reports."""

    id: str
    url: str
    # As `name@3`.
    version: str
    items: int
    # How many items ended with each error code.
    errors: Counter[str]


def take_ended(client: redis.Redis) -> list[Ended]:
    """Lease and return some requests whose callbacks are due.

    Each is returned again, to any process, unless `forget` is called within seconds.
    """
    ended = []
    for id, flat in _CALLBACKS.run(client, {"told": [], "most": _AT_ONCE, "lease": _LEASE_MS}):
        fields = {k.decode(): v.decode() for k, v in zip(flat[::2], flat[1::2], strict=True)}
        items = int(fields["count"])
        counts = Counter({k[6:]: int(v) for k, v in fields.items() if k.startswith("items:")})
        # The request itself may have expired, unanswered, while no process ran.
        counts["deadline_exceeded"] += items - counts.total()
        del counts["ok"]
        ended.append(Ended(id.decode(), fields["url"], fields["version"], items, +counts))
    return ended


def forget(client: redis.Redis, ids: Sequence[str]) -> None:
    """Delete these requests' callbacks, so that `take_ended` returns them no more."""
    _CALLBACKS.run(client, {"told": ids, "most": 0})
