"""Records since when a pool that scales to zero has had work and no worker."""

from typing import Any

import redis

from batchline.store.keys import PREFIX

# The record lapses unless it is renewed, so that none is left from a wait that nobody saw end.
_KEEP_SECONDS = 60


def record_waking(client: redis.Redis, pool: str, waking: bool) -> None:
    """Start or go on timing the pool's wait for a worker, or stop."""
    if waking:
        clock: Any = client.time()
        client.set(_key(pool), clock[0], nx=True, ex=_KEEP_SECONDS)
        client.expire(_key(pool), _KEEP_SECONDS)
    else:
        client.delete(_key(pool))


def seconds_waking(client: redis.Redis, pool: str) -> int:
    """Return how long the pool has waited for a worker, or 0 if it does not wait."""
    since: Any = client.get(_key(pool))
    if since is None:
        return 0
    clock: Any = client.time()
    return int(clock[0]) - int(since)


def _key(pool: str) -> str:
    return f"{PREFIX}pool:{pool}:waking"
