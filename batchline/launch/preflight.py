"""Checks the database, storage and Redis before a process starts. Each error says what to do."""

import logging
from importlib.util import find_spec

import redis
from django.conf import settings
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from batchline.core.errors import BatchlineError, Unavailable
from batchline.store.connection import REDIS_ERRORS
from batchline.store.server import find_twins, server_info
from inference.upgrades.compatibility import check_formats
from registry.redis_client import pool_url, pools_at, redis_urls

logger = logging.getLogger(__name__)


def check_services(pool: str | None = None) -> None:
    check_storage()
    executor = MigrationExecutor(connection)
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        raise BatchlineError(
            "the database is not migrated; run `batchline manage migrate`, or start everything "
            "with `batchline up`"
        )
    check_formats()
    # A forked child must not inherit it.
    connection.close()
    check_redis(pool)


def check_storage() -> None:
    s3 = settings.STORAGES["default"]["BACKEND"] == "storages.backends.s3.S3Storage"
    if s3 and not all(map(find_spec, ("storages", "boto3"))):
        raise BatchlineError('needs the s3 extra: uv pip install ".[s3]"', "BATCHLINE_STORAGE_URL")


def check_redis(pool: str | None = None) -> None:
    """Check the Redis of a worker's pool or, with None, every Redis.

    One that cannot be reached is only logged if another can, since the other pools still work.
    """
    urls, away = [pool_url(pool)] if pool else redis_urls(), {}
    for url in urls:
        pools = ", ".join(pools_at(url))
        setting = f"BATCHLINE_POOL_REDIS_URLS ({pools})" if pools else "BATCHLINE_REDIS_URL"
        try:
            _check_server(url, setting)
        except Unavailable as error:
            away[url] = error
    reached = [url for url in urls if url not in away]
    if not reached:
        raise away[urls[0]]
    for reason in away.values():
        logger.warning("%s", reason)
    if reached[1:] and (twins := find_twins(reached)):
        first, second = (", ".join(pools_at(url)) or "BATCHLINE_REDIS_URL" for url in twins)
        message = f"{first} and {second} name the same Redis in two ways; give both the same URL"
        raise BatchlineError(message, "BATCHLINE_POOL_REDIS_URLS")


def _check_server(url: str, setting: str) -> None:
    """Raise `Unavailable` if this Redis cannot be reached, and another error if it is unusable."""
    try:
        info = server_info(url)
    except BatchlineError as error:
        raise BatchlineError(error.message, setting) from None
    except (ValueError, TypeError) as error:
        # The parser's own message can quote a piece of the password.
        message = "has a wrong port or option; percent-encode a password's special characters"
        raise BatchlineError(message, setting) from error
    except redis.ResponseError as error:
        message = f"Redis refused a script ({error}); it must be version 7 or later, and its user "
        raise BatchlineError(f"{message}needs `~bl1:* +@all -@dangerous +info`", setting) from error
    except REDIS_ERRORS as error:
        if settings.BATCHLINE_OWN_REDIS and url == settings.BATCHLINE_REDIS_URL:
            raise BatchlineError(
                f"no Redis runs for the home {settings.BATCHLINE_HOME.path}; start "
                "`batchline up` there, or set BATCHLINE_REDIS_URL"
            ) from error
        refused = isinstance(error, redis.AuthenticationError)
        problem = "Redis refused the user or password" if refused else "cannot reach Redis"
        message = f"{problem} ({error}); check that it runs, and this URL"
        raise (BatchlineError if refused else Unavailable)(message, setting) from error
    if info.get("maxmemory") and info.get("maxmemory_policy", "noeviction") != "noeviction":
        advice = "Redis may evict items and results; set its maxmemory-policy to noeviction"
        logger.warning("%s: %s", setting, advice)
