"""Whether anything runs that could take up a version, and what is queued for it."""

from batchline.core.names import parse_ref
from batchline.store.connection import REDIS_ERRORS
from batchline.store.workers import list_workers, survey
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


def queued_items(model: str, number: int | None) -> int:
    """Those that wait for or run on that version, or with None on any. 0 if Redis is away."""
    try:
        _, queues = survey(shared_redis())
    except REDIS_ERRORS:
        return 0
    refs = ((parse_ref(queue.version), queue.items) for queue in queues)
    return sum(items for ref, items in refs if ref.model == model and number in (None, ref.target))
