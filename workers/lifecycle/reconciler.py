"""Keeps a worker in step with the registry."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import redis
from django.db import DatabaseError, InterfaceError, connection
from django.utils import timezone
from msgspec.structs import replace

from batchline.core.errors import BatchlineError, Cancelled, Unavailable
from batchline.core.versions import Version
from batchline.store.connection import REDIS_ERRORS
from batchline.store.epoch import read_epoch
from registry.artifacts.version_files import local_folder
from registry.models import AliasMove, ModelVersion, Optimization
from registry.models.fields import Leased
from registry.versions import optimizations, publish
from workers.environments.collection import collect
from workers.lifecycle.examples import examples_digest
from workers.lifecycle.gate import Gate
from workers.lifecycle.inspection.process import retest_version
from workers.lifecycle.model_cache import ModelCache
from workers.lifecycle.pipeline_gate import try_pipeline
from workers.lifecycle.preparation import environment_of, inspect_new
from workers.logs import version_log
from workers.optimization.supervisor import delete_leftovers, supervise

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# The epoch announces new work at once; the database is also asked this often, for lapsed leases.
_LOOK_SECONDS = 2
# Of each kind at a time, so that a slow build or load holds up no other.
_MAX_JOBS = 32
_COLLECT_SECONDS = 600
_OUTAGES = (DatabaseError, InterfaceError, redis.RedisError)


class Reconciler:
    """A thread that watches the registry, and does the work that waits there for this pool.

    It inspects pending versions, runs the gates of alias moves and optimizations, applies edits to
    loaded versions and unloads deleted ones. A lease on each row keeps two workers from doing the
    same job.
    """

    def __init__(
        self, client: redis.Redis, owner: str, pool: str, device: str, model_cache: ModelCache
    ) -> None:
        self._client = client
        self._owner = owner[-64:]
        self._pool = pool
        self._device = device
        self._model_cache = model_cache
        self._jobs: dict[Leased, threading.Thread] = {}
        # The owner is one life of the worker's process, named WORKER.LIFE.
        self._gate = Gate(owner.rpartition(".")[0], pool, model_cache)
        self._followed: set[AliasMove] = set()
        self._retests: list[ModelVersion] = []
        self._collect_at = time.monotonic() + _COLLECT_SECONDS
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reconciler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread, and give up its leases so that other workers take over its jobs."""
        self._stopped.set()
        self._thread.join(2)

    def _run(self) -> None:
        epoch, looked_at = "", 0.0
        followed: set[str] = set()
        while not self._stopped.wait(_TICK_SECONDS):
            try:
                latest = read_epoch(self._client)
                ended = [row for row, thread in self._jobs.items() if not thread.is_alive()]
                if latest != epoch or ended or time.monotonic() - looked_at > _LOOK_SECONDS:
                    looked_at = time.monotonic()
                    for row in ended:
                        del self._jobs[row]
                    self._model_cache.tidy()
                    self._take_jobs()
                    self._follow_gates()
                    # A version that has just loaded may have been edited while it did.
                    loaded = self._model_cache.versions()
                    self._follow_edits(loaded, followed if latest == epoch and not ended else set())
                    epoch, followed = latest, set(loaded)
                    self._collect()
                    # Each loads its model a second time, so they take turns.
                    for row in self._retests:
                        if not self._jobs and row.leased_until <= timezone.now():
                            self._start(self._retest, row)
            except (*_OUTAGES, *REDIS_ERRORS) as error:
                logger.debug("could not read the registry: %s", error)
                connection.close()
                self._stopped.wait(0.5)
            except Exception:
                logger.exception("could not follow the registry")
        with suppress(*_OUTAGES):
            for row in self._jobs:
                row.drop_lease(self._owner)

    def _collect(self) -> None:
        if time.monotonic() > self._collect_at:
            self._collect_at = time.monotonic() + _COLLECT_SECONDS
            for job in (lambda _: collect(), lambda _: delete_leftovers()):
                threading.Thread(target=_do, args=[job, "unused files"], daemon=True).start()

    def _take_jobs(self) -> None:
        """Renew the leases of running jobs, and start jobs for what waits in the registry."""
        for row in self._jobs:
            row.take_lease(self._owner)
        waiting = {"status": "pending", "pool": self._pool, "leased_until__lte": timezone.now()}
        kinds: list[tuple[Any, Callable[[Any], None]]] = [
            (ModelVersion, self._try_version),
            (AliasMove, self._gate.lead),
        ]
        for kind, job in kinds:
            capacity = _MAX_JOBS - sum(isinstance(row, kind) for row in self._jobs)
            for row in (
                kind.objects.filter(**waiting).select_related("model").order_by("pk")[:capacity]
            ):
                self._start(job, row)
        # Two at once would disturb each other's measurements.
        if not any(isinstance(row, Optimization) for row in self._jobs):
            for row in optimizations.waiting_for(self._pool)[:1]:
                self._start(self._optimize, row)

    def _start(self, job: Callable[[Any], None], row: Leased) -> None:
        if row not in self._jobs and row.take_lease(self._owner):
            self._jobs[row] = threading.Thread(target=_do, args=[job, row], daemon=True)
            self._jobs[row].start()

    def _follow_gates(self) -> None:
        """Take part, once, in each gate that this worker does not lead."""
        moves = set(AliasMove.objects.filter(status="pending").select_related("model"))
        for move in moves - self._followed - self._jobs.keys():
            threading.Thread(target=_do, args=[self._gate.follow, move], daemon=True).start()
        self._followed = moves

    def _follow_edits(self, versions: Mapping[str, Version], unchanged: set[str]) -> None:
        """Update loaded versions that were edited, drop deleted ones, and list those to retest.

        The rows of those that are `unchanged` are not read.
        """
        loaded = {uid: version for uid, version in versions.items() if uid not in unchanged}
        self._retests = [r for r in self._retests if r.uid in unchanged and r.uid in versions]
        for row in ModelVersion.objects.filter(uid__in=loaded).select_related("model"):
            if row.status == ModelVersion.Status.FAILED:
                continue
            in_use = loaded.pop(row.uid)
            if row.status != ModelVersion.Status.READY:
                continue
            if (version := row.snapshot()) != in_use:
                self._model_cache.update(version)
            tried = version.inspection.untested_with
            if tried is not None and tried != examples_digest(version.config.examples):
                self._retests.append(row)
        self._model_cache.drop(loaded)

    def _retest(self, row: ModelVersion) -> None:
        """Test the batching of a version that ran items alone for want of examples."""
        row.refresh_from_db()
        assert row.artifact
        version = row.snapshot()
        if version.inspection.untested_with not in (None, examples_digest(version.config.examples)):
            with suppress(Cancelled):
                folder = local_folder(row.artifact)
                environment = environment_of(version, folder, self._device)
                found = retest_version(version, folder, self._device, self._keep_going, environment)
                publish.record_retest(row, found)
        row.drop_lease(self._owner)

    def _optimize(self, row: Optimization) -> None:
        supervise(row, self._device, self._model_cache.can_spare, self._keep_going)

    def _keep_going(self) -> bool:
        return not self._stopped.is_set()

    def _try_version(self, row: ModelVersion) -> None:
        """Inspect and load a pending version, and mark it as ready or failed."""
        assert row.artifact
        try:
            version = row.snapshot()
            if version.inspection.graph:
                try_pipeline(version, self._model_cache)
                config, inspection = version.config, version.inspection
            else:
                folder = local_folder(row.artifact)
                self._model_cache.make_room(version, row.artifact)
                config, inspection = inspect_new(version, folder, self._device, self._keep_going)
                version = replace(version, config=config, inspection=inspection)
                self._model_cache.load(version.uid, (version, row.artifact)).result()
        except Unavailable:
            raise
        except BatchlineError as error:
            if not self._stopped.is_set():
                logger.warning("failed: %s", error, extra={"version": str(row), "uid": row.uid})
                # Whoever sees the outcome must find all the lines that led to it.
                version_log(row.uid).flush()
                publish.mark_failed(row, str(error))
        else:
            version_log(row.uid).flush()
            publish.mark_ready(row, config, inspection)


def _do(job: Callable[[Any], None], row: object) -> None:
    """Run a job. If it fails through no fault of the row, its lease lapses and it runs again."""
    try:
        job(row)
    except (*_OUTAGES, Unavailable) as error:
        logger.warning("will try %s again: %s", row, error)
    except Exception:
        logger.exception("could not finish work on %s", row)
    finally:
        connection.close()
