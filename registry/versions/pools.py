"""Asks Redis whether a pool has a worker, and what is queued for a version."""

from django.conf import settings

from batchline.core.names import parse_ref
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.membership import survey
from batchline.store.wake_times import seconds_waking
from registry.models import ModelVersion
from registry.redis_client import ask_each, pool_url, pools_at, workers_of


def may_sleep(pool: str) -> bool:
    """Return whether the pool may be without a worker, since an autoscaler starts one on demand.

    That is no longer trusted once work has waited there for BATCHLINE_WAKE_SECONDS.
    """
    if pool not in settings.BATCHLINE_SCALE_TO_ZERO_POOLS:
        return False
    waited = ask_each(lambda client: seconds_waking(client, pool))[pool_url(pool)]
    return not isinstance(waited, Exception) and waited < settings.BATCHLINE_WAKE_SECONDS


def how_to_start(pool: str) -> str:
    """Return the remedy for a pool that should have a worker and has none."""
    if pool in settings.BATCHLINE_SCALE_TO_ZERO_POOLS:
        return f"check its autoscaler, which has had {settings.BATCHLINE_WAKE_SECONDS} s"
    option = "" if pool == "default" else f" --pool {pool}"
    return f"start `batchline worker{option}`"


def why_unserved(pool: str) -> str | None:
    """Return why no worker serves this pool, with the remedy, or None if one does or soon will."""
    try:
        workers = workers_of([pool])
    except REDIS_ERRORS:
        if pools_at(pool_url(pool)):
            return f"the Redis of the pool {pool!r} cannot be reached, so no worker of it can run"
        return "Redis cannot be reached, so no worker can run; start `batchline up`"
    if workers or may_sleep(pool):
        return None
    return f"no worker of the pool {pool!r} is running; {how_to_start(pool)}"


def queued_work(model: str, number: int | None) -> list[str]:
    """Describe the items queued for a version or, with None, for any version of the model.

    The list is empty if nothing is queued. If Redis cannot be reached, it says that items may be.
    """
    ready = ModelVersion.objects.filter(model__name=model, status=ModelVersion.Status.READY)
    if not (ready if number is None else ready.filter(number=number)).exists():
        return []
    queues = []
    for url, answer in ask_each(survey).items():
        if not isinstance(answer, Exception):
            queues += answer[1]
        elif not (own := pools_at(url)) or ready.filter(pool__in=own).exists():
            remedy = "start `batchline up`, or check BATCHLINE_REDIS_URL"
            remedy = "check BATCHLINE_POOL_REDIS_URLS" if own else remedy
            cause = f"{unavailable(answer)}; {remedy}"
            return [f"any queued items, which cannot be counted now ({cause})"]
    refs = ((parse_ref(queue.version), queue.items) for queue in queues)
    count = sum(items for ref, items in refs if ref.model == model and number in (None, ref.target))
    return [f"{count} queued item{'s' * (count > 1)}"] if count else []
