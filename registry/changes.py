"""Telling web processes and workers that the registry has changed."""

import logging
from functools import cache

import redis
from django.conf import settings
from django.db import transaction

from batchline.store.connection import REDIS_ERRORS, connect
from batchline.store.epoch import raise_epoch

logger = logging.getLogger(__name__)
_connect_once = cache(connect)


def shared_redis() -> redis.Redis:
    """This process's client for code that runs in threads."""
    return _connect_once(settings.BATCHLINE_REDIS_URL)


def announce_change(**_signal: object) -> None:
    """Raise the epoch at commit. `save` and `delete` call this; `update` does not."""
    transaction.on_commit(_raise_epoch)


def _raise_epoch() -> None:
    try:
        raise_epoch(shared_redis())
    except REDIS_ERRORS as error:
        # Caches are dropped when their process reconnects, and expire in any case.
        logger.debug("could not announce a change: %s", error)
