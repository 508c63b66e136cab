"""Asks Redis whether a pool has a worker, and what is queued for a version."""

from batchline.core.names import parse_ref
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.membership import list_workers, survey
from registry.models import ModelVersion
from registry.redis_client import shared_redis


def why_unserved(pool: str) -> str | None:
    """Return why no worker serves this pool, with the remedy, or None if one does."""
    try:
        workers = list_workers(shared_redis())
    except REDIS_ERRORS:
        return "Redis cannot be reached, so no worker can run; start `batchline up`"
    if any(worker.pool == pool for worker in workers):
        return None
    option = "" if pool == "default" else f" --pool {pool}"
    return f"no worker of the pool {pool!r} is running; start `batchline worker{option}`"


def queued_work(model: str, number: int | None) -> list[str]:
    """Describe the items queued for a version or, with None, for any version of the model.

    The list is empty if nothing is queued. If Redis cannot be reached, it says that items may be.
    """
    ready = ModelVersion.objects.filter(model__name=model, status=ModelVersion.Status.READY)
    if not (ready if number is None else ready.filter(number=number)).exists():
        return []
    try:
        _, queues = survey(shared_redis())
    except REDIS_ERRORS as error:
        remedy = "start `batchline up`, or check BATCHLINE_REDIS_URL"
        return [f"any queued items, which cannot be counted now ({unavailable(error)}; {remedy})"]
    refs = ((parse_ref(queue.version), queue.items) for queue in queues)
    count = sum(items for ref, items in refs if ref.model == model and number in (None, ref.target))
    return [f"{count} queued item{'s' * (count > 1)}"] if count else []
