"""Cleans up the queues at intervals. Every web and worker process offers to do it."""

import logging
import time

import redis

from batchline.store.connection import REDIS_ERRORS
from batchline.store.scripts import SWEEP
from batchline.store.server import read_info

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 0.5
_IDLE_QUEUE_MS = 2000
# After an outage every lease has run out, and live workers need a moment to renew theirs.
_GRACE_SECONDS = 2.5


class Sweeper:
    """Takes back dead workers' entries, drops overdue ones, and deletes idle queues."""

    def __init__(self, client: redis.Redis) -> None:
        self._client = client
        self._last = self._reachable_since = time.monotonic()

    def sweep(self) -> None:
        """Run one pass, unless another process just has.

        Consumers count as dead only once this process has reached Redis for a while without a
        break.
        """
        now = time.monotonic()
        if now - self._last > _GRACE_SECONDS:
            self._reachable_since = now
        args = {
            "interval": int(INTERVAL_SECONDS * 900),
            "idle": _IDLE_QUEUE_MS,
            "recover": now - self._reachable_since >= _GRACE_SECONDS,
        }
        try:
            dead = SWEEP.run(self._client, args)
        except REDIS_ERRORS:
            self._reachable_since = time.monotonic()
            raise
        self._last = now
        for consumer in dead:
            logger.warning("a worker stopped answering", extra={"consumer": consumer.decode()})


def short_of_memory(client: redis.Redis) -> bool:
    """Return whether Redis is above 80% of `maxmemory`.

    The rest is kept for the results of work that is already accepted.
    """
    memory = read_info(client, "memory")
    used = memory.get("used_memory", 0) - memory.get("mem_not_counted_for_evict", 0)
    return bool(0 < 0.8 * memory.get("maxmemory", 0) < used)
