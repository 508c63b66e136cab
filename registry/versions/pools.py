"""Whether anything runs that could take up a version, and what is queued for it."""

from batchline.core.names import parse_ref
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.membership import list_workers, survey
from registry.changes import shared_redis
from registry.models import ModelVersion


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


def queued_work(model: str, number: int | None) -> list[str]:
    """What is or may be queued for that version, or with None for any, in words."""
    ready = ModelVersion.objects.filter(model__name=model, status=ModelVersion.Status.READY)
    if not (ready if number is None else ready.filter(number=number)).exists():
        return []
    try:
        _, queues = survey(shared_redis())
    except REDIS_ERRORS as error:
        cure = "start `batchline up`, or check BATCHLINE_REDIS_URL"
        return [f"any queued items, which cannot be counted now ({unavailable(error)}; {cure})"]
    refs = ((parse_ref(queue.version), queue.items) for queue in queues)
    count = sum(items for ref, items in refs if ref.model == model and number in (None, ref.target))
    return [f"{count} queued item{'s' * (count > 1)}"] if count else []
