"""Gives each process one synchronous Redis client, at the address in Django's settings."""

from functools import cache

import redis
from django.conf import settings

from batchline.store.connection import connect

_connect_once = cache(connect)


def shared_redis() -> redis.Redis:
    """Return this process's synchronous Redis client, which its threads share."""
    return _connect_once(settings.BATCHLINE_REDIS_URL)
