"""Tells web processes and workers that the registry has changed."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from django.db import transaction

from batchline.store.connection import REDIS_ERRORS
from batchline.store.epoch import raise_epoch
from batchline.store.membership import move_queues
from batchline.store.telemetry.version_logs import delete_log
from registry.redis_client import shared_redis

if TYPE_CHECKING:
    from registry.models import ModelVersion

logger = logging.getLogger(__name__)


def announce_change(**_signal: object) -> None:
    """Raise the epoch when the transaction commits, which invalidates every registry cache.

    Signals call this after `save` and `delete`. After a queryset's `update`, call it yourself.
    """
    transaction.on_commit(_raise_epoch)


def follow_pool(instance: "ModelVersion", **_signal: object) -> None:
    """Move a saved version's queues to its pool, in case the pool was edited."""

    def move() -> None:
        with suppress(*REDIS_ERRORS):
            move_queues(shared_redis(), instance.uid, instance.pool)

    # A pipeline's own queue is served by the web processes.
    if instance.status == instance.Status.READY and not instance.inspection.graph:
        transaction.on_commit(move)


def delete_version_log(instance: "ModelVersion", **_signal: object) -> None:
    """Delete a deleted version's log. If Redis is away, the log is left to expire."""

    def delete() -> None:
        with suppress(*REDIS_ERRORS):
            delete_log(shared_redis(), instance.uid)

    transaction.on_commit(delete)


def _raise_epoch() -> None:
    try:
        raise_epoch(shared_redis())
    except REDIS_ERRORS as error:
        # Caches are dropped when their process reconnects, and expire in any case.
        logger.debug("could not announce a change: %s", error)
