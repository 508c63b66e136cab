"""Tells web processes and workers that the registry has changed."""

import logging
from contextlib import suppress

import redis
from django.db import DatabaseError, transaction

from batchline.store.connection import REDIS_ERRORS
from batchline.store.epoch import raise_epoch
from batchline.store.membership import move_queues, survey
from batchline.store.queue.pipeline_consumer import DRIVERS_POOL, MOVED_POOL
from batchline.store.telemetry.version_logs import delete_log
from registry.models import ModelVersion, UnannouncedChange
from registry.redis_client import ask_each, pool_redis, redis_at, shared_redis

logger = logging.getLogger(__name__)

_AT_ONCE = 500


def announce_change(**_signal: object) -> None:
    """Raise the epoch when the transaction commits, which invalidates every registry cache.

    Signals call this after `save` and `delete`. After a queryset's `update`, call it yourself.
    """
    UnannouncedChange.objects.create()
    transaction.on_commit(_try_to_announce)


def announce_pending() -> bool:
    """Raise the epoch if a committed change has not been announced. Return whether there was one.

    If a Redis is away, the change waits for the next call, by any process.
    """
    pending = list(UnannouncedChange.objects.values_list("pk", flat=True)[:_AT_ONCE])
    if pending:
        answers = ask_each(raise_epoch).values()
        errors = [answer for answer in answers if answer]
        if errors:
            logger.debug("could not announce a change: %s", errors[0])
        if len(errors) < len(answers):
            # One row is enough to have those that were away told later.
            UnannouncedChange.objects.filter(pk__in=pending[bool(errors) :]).delete()
    return bool(pending)


def follow_pool(instance: ModelVersion, **_signal: object) -> None:
    """Move a saved version's queues to its pool, in case the pool was edited."""

    def move(client: redis.Redis) -> None:
        move_queues(client, instance.uid, _pool_in(client, instance.pool))

    # A pipeline's own queue is served by the web processes.
    if instance.status == instance.Status.READY and not instance.inspection.graph:
        transaction.on_commit(lambda: ask_each(move))


def follow_pools() -> None:
    """Move every queue that is offered to another pool than its version's, on each Redis.

    That is left when a Redis was away at an edit, or a pool has been given another Redis.
    """
    for url, answer in ask_each(survey).items():
        queues = [] if isinstance(answer, Exception) else answer[1]
        offered = {(q.version, q.pool) for q in queues if q.items and q.pool != DRIVERS_POOL}
        models = {name.partition("@")[0] for name, _ in offered}
        rows = ModelVersion.objects.filter(model__name__in=models)
        columns = rows.values_list("model__name", "number", "uid", "pool")
        versions = {f"{model}@{number}": (uid, pool) for model, number, uid, pool in columns}
        for name, old in offered:
            if name in versions and old != (new := _pool_in(redis_at(url), versions[name][1])):
                move_queues(redis_at(url), versions[name][0], new)


def _pool_in(client: redis.Redis, pool: str) -> str:
    """Return the pool to which this Redis is to offer the items that wait there for `pool`."""
    return pool if client is pool_redis(pool) else MOVED_POOL


def delete_version_log(instance: ModelVersion, **_signal: object) -> None:
    """Delete a deleted version's log. If Redis is away, the log is left to expire."""

    def delete() -> None:
        with suppress(*REDIS_ERRORS):
            delete_log(shared_redis(), instance.uid)

    transaction.on_commit(delete)


def _try_to_announce() -> None:
    # The change itself has been made, so its caller must get no error.
    with suppress(DatabaseError):
        announce_pending()
