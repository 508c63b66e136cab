"""Tells web processes and workers that the registry has changed."""

import logging
from contextlib import suppress

from django.db import DatabaseError, transaction

from batchline.store.connection import REDIS_ERRORS
from batchline.store.epoch import raise_epoch
from batchline.store.membership import move_queues
from batchline.store.telemetry.version_logs import delete_log
from registry.models import ModelVersion, UnannouncedChange
from registry.redis_client import shared_redis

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

    If Redis is away, the change waits for the next call, by any process.
    """
    pending = list(UnannouncedChange.objects.values_list("pk", flat=True)[:_AT_ONCE])
    if pending:
        try:
            raise_epoch(shared_redis())
        except REDIS_ERRORS as error:
            logger.debug("could not announce a change: %s", error)
        else:
            UnannouncedChange.objects.filter(pk__in=pending).delete()
    return bool(pending)


def follow_pool(instance: ModelVersion, **_signal: object) -> None:
    """Move a saved version's queues to its pool, in case the pool was edited."""

    def move() -> None:
        with suppress(*REDIS_ERRORS):
            move_queues(shared_redis(), instance.uid, instance.pool)

    # A pipeline's own queue is served by the web processes.
    if instance.status == instance.Status.READY and not instance.inspection.graph:
        transaction.on_commit(move)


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
