"""Estimates each pool's backlog in seconds of work, on which an autoscaler sizes the pool.

The backlog is above zero whenever the pool needs a worker, even if nothing is queued.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypedDict

from django.conf import settings
from django.utils import timezone

from batchline.core.errors import BatchlineError
from batchline.core.names import parse_ref
from batchline.store.connection import REDIS_ERRORS
from batchline.store.membership import QueueDepth, WorkerReport, list_workers, survey
from batchline.store.telemetry.series import Period, lately_active, read_series, total
from batchline.store.wake_times import record_waking
from inference.models import Job
from registry.models import AliasMove, ModelVersion, Optimization
from registry.redis_client import ask_each, pool_redis, pool_url, shared_redis
from registry.releases.aliases import expire_moves
from registry.releases.gates import models_of
from registry.versions.pools import may_sleep

# A caller who has come and gone counts for this long, so that no poll of an autoscaler misses it.
RECENT_SECONDS = 60
# The least backlog of a pool that needs a worker. Kubernetes counts in thousandths.
_LEAST_SECONDS = 0.001
# What work of unknown length counts as: enough for one worker, which then measures it.
_UNKNOWN_SECONDS = 1
# Where an item's cost is looked for, as a period and its last points: two minutes, then a week.
_COST_WINDOWS: tuple[tuple[Period, int | None], ...] = (("hour", 4), ("week", None))


class PoolReport(TypedDict):
    """A pool's workers, and the time that one of them would need for the work that waits.

    `live_seconds` is the part that callers wait for, in versions that a worker has loaded. A pool
    that keeps up has no backlog, so `busy_workers` says how many of its workers it is using. A pool
    that scales to zero and has no worker is `asleep`, or `waking` if it has a backlog.
    """

    name: str
    state: Literal["running", "asleep", "waking", "unserved"]
    workers: int
    busy_workers: float
    backlog_seconds: float
    live_seconds: float


class _Model(NamedTuple):
    """A version that workers load. `name` is `model@number`."""

    name: str
    uid: str
    pool: str


def pool_report(pool: str, recent: float = RECENT_SECONDS) -> PoolReport:
    """Return the report of one pool, which need have no version or worker yet.

    Raise if its backlog cannot be told, since an autoscaler would take a zero for the truth.
    """
    workers: list[WorkerReport] = []
    queues: list[QueueDepth] = []
    for url, answer in ask_each(survey).items():
        if not isinstance(answer, Exception):
            workers += answer[0]
            queues += answer[1]
        elif url == pool_url(pool):
            raise answer
    backlog, live = _backlogs(workers, queues, recent)
    return _report(pool, workers, _busy_workers()[pool], backlog[pool], live[pool])


def pool_reports(
    workers: Sequence[WorkerReport], queues: Sequence[QueueDepth], also: Iterable[str] = ()
) -> list[PoolReport]:
    """Return the reports of the pools that have a worker or a backlog, or that scale to zero."""
    backlog, live = _backlogs(workers, queues, RECENT_SECONDS)
    pools = {*also, *settings.BATCHLINE_SCALE_TO_ZERO_POOLS, *backlog, *(w.pool for w in workers)}
    busy = _busy_workers()
    return [_report(pool, workers, busy[pool], backlog[pool], live[pool]) for pool in sorted(pools)]


def time_wakings() -> None:
    """Time how long each pool that scales to zero waits for a worker. The control loop calls it."""
    for pool in settings.BATCHLINE_SCALE_TO_ZERO_POOLS:
        # Otherwise a move that nobody watches could wake the pool, and go live, much later.
        expire_moves()
        with suppress(*REDIS_ERRORS):
            client = pool_redis(pool)
            served = any(w.takes_work and w.pool == pool for w in list_workers(client))
            record_waking(client, pool, not served and pool_report(pool)["backlog_seconds"] > 0)


def _report(
    pool: str, workers: Sequence[WorkerReport], busy: float, backlog: float, live: float
) -> PoolReport:
    working = [worker for worker in workers if worker.pool == pool and worker.takes_work]
    count = len(working)
    report: PoolReport = {
        "name": pool,
        "state": "running" if count else "unserved",
        "workers": count,
        # It must add no worker: not for versions that run at once, nor for a rollout's extra one.
        "busy_workers": round(min(busy, sum(worker.ready for worker in working)), 3),
        "backlog_seconds": round(backlog, 3),
        "live_seconds": round(live, 3),
    }
    if not count and may_sleep(pool):
        report["state"] = "waking" if backlog else "asleep"
    return report


def _backlogs(
    workers: Sequence[WorkerReport], queues: Sequence[QueueDepth], recent: float
) -> tuple[defaultdict[str, float], defaultdict[str, float]]:
    """Return the seconds of all work, and of live work, by pool."""
    queues = [queue for queue in queues if queue.items]
    jobs, chores = _job_rows(), _chores()
    called = lately_active(shared_redis(), recent) if settings.BATCHLINE_SCALE_TO_ZERO_POOLS else []
    refs = {*called, *(queue.version for queue in queues), *(ref for ref, _ in chores)}
    models = _models_by_ref(refs.union(*(steps for steps, _ in jobs)))

    # Jobs and pipelines' stored requests queue only a part of their items at a time.
    coming: Counter[_Model] = Counter()
    for steps, rows in jobs:
        coming.update(dict.fromkeys({model for ref in steps for model in models[ref]}, rows))
    queued: defaultdict[str, Counter[_Model]] = defaultdict(Counter)
    for queue in queues:
        for model in models[queue.version]:
            (queued[queue.lane] if model.name == queue.version else coming)[model] += queue.items
    items = (queued["background"] | coming) + queued["live"] + queued["shadow"]

    backlog: defaultdict[str, float] = defaultdict(float)
    live: defaultdict[str, float] = defaultdict(float)
    costs = _seconds_an_item({model.name for model in items})
    # More workers would not help the callers who wait for a first worker, or for a load.
    loaded = {uid for worker in workers for uid in worker.loaded}
    for model, count in items.items():
        cost = costs.get(model.name, 0)
        backlog[model.pool] += count * cost or _UNKNOWN_SECONDS
        live[model.pool] += queued["live"][model] * cost * (model.uid in loaded)
    for ref, pool in chores:
        # A pipeline is tried on its steps' workers too.
        for each in {pool, *(model.pool for model in models[ref])}:
            backlog[each] += _UNKNOWN_SECONDS
    for pool in {*backlog, *(model.pool for ref in called for model in models[ref])}:
        backlog[pool] = max(backlog[pool], _LEAST_SECONDS)
    return backlog, live


def _busy_workers() -> defaultdict[str, float]:
    """Return how many workers of each pool were at work, on average over the last 30 to 60 s."""
    window = read_series(shared_redis(), "hour", lambda _: True, 2)
    worked = {ref: total(points).worker_microseconds for ref, points in window.versions.items()}
    models = _models_by_ref([ref for ref in worked if worked[ref]])
    busy: defaultdict[str, float] = defaultdict(float)
    for ref, microseconds in worked.items():
        for model in models[ref]:
            busy[model.pool] += microseconds / 1e6 / (window.now - window.start)
    return busy


def _job_rows() -> list[tuple[list[str], int]]:
    """Return the versions of each job that is being fed, and how many rows it has yet to run."""
    fed = Job.objects.filter(status__in=Job.OPEN, leased_until__gt=timezone.now())
    found = []
    for job in fed.only("model_name", "version_number", "steps", "rows", "done_rows", "passes"):
        # The file is still being read, or a retry passes over most of its rows.
        left = 1 if job.rows is None or job.passes > 1 else job.rows - job.done_rows
        found.append((list(job.steps.values()) or [job.ref], left))
    return found


def _chores() -> list[tuple[str, str]]:
    """Return the version and the pool of each inspection, gate and optimization not yet ended."""
    versions = ModelVersion.objects.filter(status=ModelVersion.Status.PENDING)
    moves = AliasMove.objects.filter(status__in=AliasMove.UNDER_WAY).select_related("model")
    optimizations = Optimization.objects.filter(status__in=Optimization.OPEN).exclude(original=None)
    rows = [
        *versions.values_list("model__name", "number", "pool"),
        *((move.model.name, move.candidate, move.pool) for move in moves),
        *optimizations.values_list("model__name", "original_number", "original__pool"),
    ]
    return [(f"{model}@{number}", pool) for model, number, pool in rows]


def _models_by_ref(refs: Collection[str]) -> defaultdict[str, list[_Model]]:
    """Return what workers run for each `model@number`: the version, or a pipeline's steps."""
    parsed = list(map(parse_ref, refs))
    rows = ModelVersion.objects.filter(
        model__name__in={ref.model for ref in parsed}, number__in={ref.target for ref in parsed}
    )
    found: defaultdict[str, list[_Model]] = defaultdict(list)
    for model, number, uid, pool in rows.values_list("model__name", "number", "uid", "pool"):
        found[f"{model}@{number}"] = [_Model(f"{model}@{number}", uid, pool)]
    # The text filter only spares decoding the versions that cannot be pipelines.
    for row in rows.filter(findings_json__contains='"graph":').select_related("model"):
        found[str(row)] = []
        with suppress(BatchlineError):
            steps = models_of(row.snapshot()) if str(row) in refs else []
            found[str(row)] = [_Model(str(step), step.uid, step.config.pool) for step in steps]
    return found


def _seconds_an_item(versions: set[str]) -> dict[str, float]:
    """Return the mean time that a worker has spent on an item, of the versions that have run."""
    costs: dict[str, float] = {}
    for period, size in _COST_WINDOWS:
        if not (unknown := versions - costs.keys()):
            break
        window = read_series(shared_redis(), period, unknown.__contains__, size)
        for version, points in window.versions.items():
            timed = [point for point in points if point.worker_microseconds]
            if items := sum(point.started for point in timed):
                costs[version] = sum(point.worker_microseconds for point in timed) / items / 1e6
    return costs
