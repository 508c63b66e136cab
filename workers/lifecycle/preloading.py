"""Loads what a new worker's pool is serving, so that the workers before it can be stopped."""

import logging
import time
from collections.abc import Callable

import redis
from django.db import DatabaseError, InterfaceError, connection
from django.db.models import Count

from batchline.core.errors import BatchlineError
from batchline.store.connection import REDIS_ERRORS
from batchline.store.membership import is_refused, list_workers
from batchline.store.telemetry.series import lately_active
from registry.models import ModelVersion
from registry.redis_client import shared_redis
from workers.lifecycle.model_cache import ModelCache

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5
# A version with no alias is in use for this long after its last call.
_IN_USE_SECONDS = 24 * 3600


class Preloader:
    """Loads the versions that the pool's other workers hold, as far as they fit beside each other.

    Versions with an alias come first. The engine runs meanwhile, and takes what has been loaded.
    """

    def __init__(
        self, client: redis.Redis, worker: str, pool: str, model_cache: ModelCache
    ) -> None:
        self._client = client
        self._worker = worker
        self._pool = pool
        self._model_cache = model_cache
        # Those that were loaded or had no room. One that is evicted again is not loaded twice.
        self._done: set[str] = set()

    def run(self, stopping: Callable[[], bool]) -> bool:
        """Return True once nothing is missing, and False if the worker stops first.

        A version that others serve and that does not load here is tried again and again, since
        stopping those others would fail its callers. One that is no longer in use holds up nothing.
        """
        while not stopping():
            try:
                if not (missing := self._missing()):
                    return True
                # Unlike `all`, it goes on after a failure.
                if min(stopping() or self._load(row) for row in missing):
                    continue
            except (DatabaseError, InterfaceError, *REDIS_ERRORS) as error:
                logger.debug("could not load the pool's versions: %s", error)
            finally:
                connection.close()
            time.sleep(_RETRY_SECONDS)
        return False

    def _missing(self) -> list[ModelVersion]:
        workers = list_workers(self._client)
        others = [each for each in workers if each.pool == self._pool and each.id != self._worker]
        uids = {uid for other in others for uid in other.loaded} - self._done
        rows = ModelVersion.objects.filter(
            uid__in=uids, pool=self._pool, status=ModelVersion.Status.READY
        )
        rows = rows.select_related("model").alias(named=Count("aliases"))
        return list(rows.order_by("-named", "-pk"))

    def _load(self, row: ModelVersion) -> bool:
        """Return whether the version is dealt with."""
        fields = {"version": str(row), "uid": row.uid}
        try:
            if self._model_cache.has_capacity(row.snapshot()):
                self._model_cache.load(row.uid).result()
            else:
                logger.warning("no room for it; it will load when it is called", extra=fields)
        except BatchlineError as error:
            if _is_in_use(row) and not is_refused(self._client, row.uid):
                logger.error("not ready, since other workers serve this: %s", error, extra=fields)
                return False
        self._done.add(row.uid)
        return True


def _is_in_use(row: ModelVersion) -> bool:
    """Return whether a version has callers. A worker holds one long after they have gone."""
    named = row.aliases.exists() or row.challenges.exists()
    return named or str(row) in lately_active(shared_redis(), _IN_USE_SECONDS)
