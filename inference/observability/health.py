"""Checks whether the installation can serve, and says what is wrong if it cannot."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import redis
from django.conf import settings
from django.core.files.storage import FileSystemStorage, storages
from django.db import InterfaceError, OperationalError, connection

from batchline.core.names import LIVE
from batchline.core.system.disk import DISK_FULL, DiskFull
from batchline.reserve import is_full
from batchline.store.connection import DISK_FAILS, REDIS_ERRORS, unavailable
from batchline.store.membership import QueueDepth, WorkerReport, survey
from batchline.store.queue.pipeline_consumer import DRIVERS_POOL, MOVED_POOL
from batchline.store.sweeper import short_of_memory
from inference.observability.backlog import PoolReport, pool_reports
from inference.upgrades.compatibility import running_processes
from registry.models import Alias, ModelVersion, RegisteredModel
from registry.redis_client import all_workers, ask_each, pools_at
from registry.versions.pools import how_to_start, may_sleep


def readiness() -> dict[str, bool]:
    """Return whether the database and Redis answer, and whether any worker takes work.

    A pool that is scaled to zero counts as a worker.
    The result names no model, since the readiness route needs no key.
    """
    checks = {"database": True, "redis": True, "worker": False}
    try:
        RegisteredModel.objects.exists()
    except (OperationalError, InterfaceError):
        checks["database"] = False
    finally:
        connection.close_if_unusable_or_obsolete()
    try:
        served = any(worker.takes_work for worker in all_workers())
        checks["worker"] = served or any(map(may_sleep, settings.BATCHLINE_SCALE_TO_ZERO_POOLS))
    except REDIS_ERRORS:
        checks["redis"] = False
    return checks


def status(may_see: Callable[[str], bool] = lambda _: True) -> dict[str, Any]:
    """Return the models, workers, pools, queues and problems, as plain data."""
    problems: list[str] = []
    workers: list[WorkerReport] = []
    queues: list[QueueDepth] = []
    answers = ask_each(_examine)
    for url, answer in answers.items():
        own = ", ".join(pools_at(url))
        if isinstance(answer, Exception):
            remedy = "start `batchline up` or check BATCHLINE_REDIS_URL"
            remedy = "start it or check BATCHLINE_POOL_REDIS_URLS" if own else remedy
            answer = [], [], f"Redis cannot be reached; {remedy}"
        workers += answer[0]
        queues += answer[1]
        if answer[2]:
            problems.append(f"the pool {own}: {answer[2]}" if own else answer[2])
    problems += _full_disks()
    reports: list[PoolReport] = []
    if not isinstance(answers[settings.BATCHLINE_REDIS_URL], Exception):
        with suppress(OperationalError, InterfaceError, *REDIS_ERRORS):
            reports = pool_reports(workers, queues)
    queues = [queue for queue in queues if queue.items and may_see(queue.version.split("@")[0])]
    try:
        models, names, pools = _registry(may_see)
    except (OperationalError, InterfaceError):
        models, names, pools = [], {}, set()
        problems.append("the database cannot be read; check BATCHLINE_DATABASE_URL and migrate")

    working = {worker.pool for worker in workers if worker.takes_work}
    working |= {report["name"] for report in reports if report["state"] != "unserved"}
    pools |= {queue.pool for queue in queues if queue.pool not in (DRIVERS_POOL, MOVED_POOL)}
    needed = pools or (set() if working else {"default"})
    for pool in sorted(needed - working):
        problems.append(f"no worker takes work in the pool {pool}; {how_to_start(pool)}")
    for worker in workers:
        worker.loaded = sorted(names[uid] for uid in worker.loaded if uid in names)
    return {
        "models": models,
        "workers": msgspec.to_builtins(workers),
        "processes": msgspec.to_builtins(running_processes()),
        "pools": reports,
        "queues": msgspec.to_builtins(queues),
        "problems": problems,
    }


def _examine(client: redis.Redis) -> tuple[list[WorkerReport], list[QueueDepth], str]:
    """Return the workers and queues of one Redis, and its problem if it has one."""
    workers: list[WorkerReport] = []
    queues: list[QueueDepth] = []
    try:
        workers, queues = survey(client)
        # Redis refuses this while it cannot write.
        client.ping()
    except REDIS_ERRORS as error:
        if not isinstance(unavailable(error), DiskFull):
            raise
        return workers, queues, DISK_FAILS
    short = "Redis is near its memory limit, so new requests are refused"
    return workers, queues, short if short_of_memory(client) else ""


def _full_disks() -> list[str]:
    folders = {"home": settings.BATCHLINE_HOME.path}
    if isinstance(storage := storages["default"], FileSystemStorage):
        folders["artifact store"] = Path(storage.location)
    full = [name for name, folder in folders.items() if folder.exists() and is_full(folder)]
    return [f"{' and '.join(full)}: {DISK_FULL}"] if full else []


def _registry(may_see: Callable[[str], bool]) -> tuple[list[Any], dict[str, str], set[str]]:
    """Return the models, each version's name by its uid, and the pools that need a worker."""
    models: dict[str, Any] = {
        name: {"name": name, "aliases": {}, "latest": None}
        for name in RegisteredModel.objects.values_list("name", flat=True)
        if may_see(name)
    }
    names, pools = {}, set()
    columns = ("model__name", "number", "uid", "status", "error", "pool")
    for name, number, uid, state, error, pool in ModelVersion.objects.order_by(
        "number"
    ).values_list(*columns):
        if name in models:
            names[uid] = f"{name}@{number}"
            models[name]["latest"] = {"version": number, "status": state, "error": error or None}
            if state == ModelVersion.Status.PENDING:
                pools.add(pool)
    aliases = Alias.objects.values_list("model__name", "name", "version__number", "version__pool")
    for name, alias, number, pool in sorted(aliases, key=lambda row: (row[1] != LIVE, row[1])):
        if name in models:
            models[name]["aliases"][alias] = number
            pools.add(pool)
    return list(models.values()), names, pools
