"""Checks the database, storage and Redis before a process starts. Each error says what to do."""

import logging
from importlib.util import find_spec

import redis
from django.conf import settings
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from batchline.core.errors import BatchlineError
from batchline.store.connection import REDIS_ERRORS
from batchline.store.server import server_info
from inference.upgrades.compatibility import check_formats

logger = logging.getLogger(__name__)


def check_services() -> None:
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
    check_redis()


def check_storage() -> None:
    s3 = settings.STORAGES["default"]["BACKEND"] == "storages.backends.s3.S3Storage"
    if s3 and not all(map(find_spec, ("storages", "boto3"))):
        raise BatchlineError('needs the s3 extra: uv pip install ".[s3]"', "BATCHLINE_STORAGE_URL")


def check_redis() -> None:
    try:
        info = server_info(settings.BATCHLINE_REDIS_URL)
    except (ValueError, TypeError) as error:
        # The parser's own message can quote a piece of the password.
        message = "has a wrong port or option; percent-encode a password's special characters"
        raise BatchlineError(message, "BATCHLINE_REDIS_URL") from error
    except redis.ResponseError as error:
        message = f"Redis refused a script ({error}); it must be version 7 or later, and its user "
        raise BatchlineError(
            f"{message}needs `~bl1:* +@all -@dangerous +info`", "BATCHLINE_REDIS_URL"
        ) from error
    except REDIS_ERRORS as error:
        if settings.BATCHLINE_OWN_REDIS:
            raise BatchlineError(
                f"no Redis runs for the home {settings.BATCHLINE_HOME.path}; start "
                "`batchline up` there, or set BATCHLINE_REDIS_URL"
            ) from error
        refused = isinstance(error, redis.AuthenticationError)
        problem = "Redis refused the user or password" if refused else "cannot reach Redis"
        message = f"{problem} ({error}); check that it runs, and this URL"
        raise BatchlineError(message, "BATCHLINE_REDIS_URL") from error
    if info.get("maxmemory") and info.get("maxmemory_policy", "noeviction") != "noeviction":
        logger.warning("Redis may evict items and results; set its maxmemory-policy to noeviction")
