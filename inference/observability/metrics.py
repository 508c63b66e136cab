"""Defines the metrics, counts them in each process, and exports the totals to Prometheus."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from django.db import DatabaseError, InterfaceError
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from batchline.core.data.items import Items
from batchline.core.errors import BatchlineError
from batchline.store.membership import QueueDepth, WorkerReport
from batchline.store.telemetry.counters import read_counts
from inference.observability.backlog import pool_reports
from inference.quality.drift import watch as drift
from registry.redis_client import shared_redis, survey_all

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60, 600)
_VERSION = ["model", "version"]


@dataclass
class Histogram:
    """A histogram that is stored as integer fields in a version's counters.

    Each bucket has a field, and so does the sum. A sum of seconds is stored in microseconds.
    """

    name: str
    help: str
    bounds: tuple[float, ...]

    def __post_init__(self) -> None:
        self._buckets = [f"{self.name}:{bound}" for bound in (*self.bounds, "+Inf")]
        self._sum = f"{self.name}:sum"
        self._scale = 1_000_000 if self.name.endswith("_seconds") else 1

    def observe(self, counts: Counter[str], value: float, times: int = 1) -> None:
        counts[self._buckets[bisect_left(self.bounds, value)]] += times
        counts[self._sum] += round(value * times * self._scale)

    def count(self, counts: Counter[str]) -> int:
        return sum(counts[bucket] for bucket in self._buckets)

    def total(self, counts: Counter[str]) -> float:
        return counts[self._sum] / self._scale

    def family(self, totals: dict[str, Counter[str]]) -> Metric:
        """Build the Prometheus metric family from each version's totals."""
        family = HistogramMetricFamily(f"batchline_{self.name}", self.help, labels=_VERSION)
        bounds = [*(str(float(bound)) for bound in self.bounds), "+Inf"]
        for version, counts in totals.items():
            running = accumulate(counts[bucket] for bucket in self._buckets)
            buckets = list(zip(bounds, running, strict=True))
            family.add_metric(version.split("@"), buckets, self.total(counts))
        return family


QUEUE_TIME = Histogram("queue_seconds", "An item's wait before a worker started on it.", _SECONDS)
COMPUTE_TIME = Histogram("compute_seconds", "One call of the model.", _SECONDS)
BATCH_SIZE = Histogram("batch_size", "Items in one call.", tuple(2**n for n in range(11)))
FIRST_TOKEN_TIME = Histogram("first_token_seconds", "From queueing to a first token.", _SECONDS)
TOKEN_RATE = Histogram("tokens_per_second", "An item's, after its first.", BATCH_SIZE.bounds)


def count_results(counts: Counter[str], results: Items) -> None:
    """Count each result as `ok` or under its error code."""
    for block in results.blocks:
        counts["items:ok"] += len(block.indexes)
    for error in results.errors.values():
        counts[f"items:{error.code}"] += 1


def count_refusal(counts: Counter[str], error: BatchlineError) -> None:
    counts[f"refused:{error.code}"] += 1


def exposition(may_see: Callable[[str], bool]) -> bytes:
    """Return the totals of all processes in Prometheus's text format.

    Only the models that `may_see` allows are included.
    """
    return generate_latest(_TotalsCollector(may_see))


class _TotalsCollector(Collector):
    def __init__(self, may_see: Callable[[str], bool]) -> None:
        self._may_see = may_see

    def collect(self) -> Iterator[Metric]:
        totals = {v: counts for v, counts in read_counts(shared_redis()).items() if self._shows(v)}
        yield _counter("items", "outcome", "Items by their result: ok or an error's code.", totals)
        yield _counter("refused", "code", "Requests told to retry later.", totals)
        yield _counter("log_items", "outcome", "Items written to the log, or dropped.", totals)
        for histogram in (QUEUE_TIME, COMPUTE_TIME, BATCH_SIZE):
            yield histogram.family(totals)
        rolling = {version: counts for version, counts in totals.items() if counts["tokens:prompt"]}
        yield _counter(
            "tokens", "kind", "Tokens of prompts, of those cached, and generated.", rolling
        )
        yield from (FIRST_TOKEN_TIME.family(rolling), TOKEN_RATE.family(rolling))
        workers, queues = survey_all()
        yield from self._gauges(totals, workers, queues)
        # Only these need the database, and the others matter most when it is down.
        with suppress(DatabaseError, InterfaceError):
            yield from _backlog_gauges(workers, queues)
            yield from drift.gauges(self._may_see)

    def _gauges(
        self, totals: dict[str, Counter[str]], workers: list[WorkerReport], queues: list[QueueDepth]
    ) -> Iterator[Metric]:
        for name, field, text in (
            ("items", "items", "Items that wait or run."),
            ("bytes", "bytes", "Their tensors' size."),
            ("oldest_seconds", "oldest_seconds", "The age of the oldest of them."),
        ):
            gauge = GaugeMetricFamily(f"batchline_queue_{name}", text, labels=[*_VERSION, "lane"])
            # An idle queue has no keys in Redis, but an autoscaler needs to see its zero.
            values = {(version, lane): 0 for version in totals for lane in ("live", "background")}
            values |= {
                (q.version, q.lane): getattr(q, field) for q in queues if self._shows(q.version)
            }
            for (version, lane), value in values.items():
                gauge.add_metric([*version.split("@"), lane], value)
            yield gauge

        depth = GaugeMetricFamily(
            "batchline_pool_items", "Items queued for a pool.", labels=["pool"]
        )
        live = GaugeMetricFamily("batchline_workers", "Workers that take work.", labels=["pool"])
        pools = {"default", *(w.pool for w in workers), *(q.pool for q in queues)}
        # No worker serves a name in parentheses.
        for pool in sorted(pool for pool in pools if not pool.startswith("(")):
            depth.add_metric([pool], sum(q.items for q in queues if q.pool == pool))
            live.add_metric([pool], sum(w.takes_work for w in workers if w.pool == pool))
        labels = ["worker", "pool", "device"]
        loaded = GaugeMetricFamily("batchline_loaded_versions", "Versions held.", labels=labels)
        memory = GaugeMetricFamily("batchline_worker_memory_bytes", "Resident size.", labels=labels)
        used = GaugeMetricFamily("batchline_gpu_used_bytes", "GPU memory in use.", labels=labels)
        size = GaugeMetricFamily("batchline_gpu_total_bytes", "GPU memory in all.", labels=labels)
        for worker in workers:
            readings = (
                (loaded, len(worker.loaded)),
                (memory, worker.memory_bytes),
                (used, worker.gpu_used_bytes),
                (size, worker.gpu_total_bytes),
            )
            for family, reading in readings:
                if reading is not None:
                    family.add_metric([worker.id, worker.pool, worker.device], reading)
        yield from (depth, live, loaded, memory, used, size)

    def _shows(self, version: str) -> bool:
        return self._may_see(version.partition("@")[0])


def _backlog_gauges(workers: list[WorkerReport], queues: list[QueueDepth]) -> Iterator[Metric]:
    backlog, live, busy, sleeping = (
        GaugeMetricFamily(f"batchline_pool_{name}", text, labels=["pool"])
        for name, text in (
            ("backlog_seconds", "The time that one worker would need for all that waits."),
            ("live_seconds", "The part of that for which callers wait."),
            ("busy_workers", "Workers at work, on average over the last 30 to 60 s."),
            ("sleeping", "1 if it is scaled to zero, and its first worker is not overdue."),
        )
    )
    for pool in pool_reports(workers, queues, also=["default"]):
        backlog.add_metric([pool["name"]], pool["backlog_seconds"])
        live.add_metric([pool["name"]], pool["live_seconds"])
        busy.add_metric([pool["name"]], pool["busy_workers"])
        sleeping.add_metric([pool["name"]], pool["state"] in ("asleep", "waking"))
    yield from (backlog, live, busy, sleeping)


def _counter(name: str, label: str, text: str, totals: dict[str, Counter[str]]) -> Metric:
    family = CounterMetricFamily(f"batchline_{name}", text, labels=[*_VERSION, label])
    for version, counts in totals.items():
        for field, count in sorted(counts.items()):
            if field.startswith(f"{name}:"):
                family.add_metric([*version.split("@"), field.partition(":")[2]], count)
    return family
