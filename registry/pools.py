"""Whether anything runs that could take up a version."""

from batchline.store.connection import REDIS_ERRORS
from batchline.store.workers import list_workers
from registry.changes import shared_redis


def why_unserved(pool: str) -> str | None:
    """None while a worker of this pool runs; otherwise the cause and its remedy."""
    try:
        workers = list_workers(shared_redis())
    except REDIS_ERRORS:
        return "Redis cannot be reached, so no worker can run; start `batchline up`"
    if any(worker.pool == pool for worker in workers):
        return None
    option = "" if pool == "default" else f" --pool {pool}"
    return f"no worker of the pool {pool!r} is running; start `batchline worker{option}`"
