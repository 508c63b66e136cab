"""Throughput, errors, latency and batch size, lately and over time."""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypedDict

from batchline.store.telemetry.series import RINGS, Counts, Period, fold_counts, read_series, total
from registry.changes import shared_redis
from registry.queries.describe import Time

RECENT_SECONDS = 300

# Whether the one who asks may see the model of this name.
MaySee = Callable[[str], bool]


class Traffic(TypedDict):
    """`errors` counts every item that ended in one; `failed` leaves out invalid and cancelled ones.

    `refused` counts requests. Times are means: an item's wait, and one call of the model.
    """

    items: int
    items_per_second: float
    errors: int
    failed: int
    error_rate: float | None
    refused: int
    queue_ms: float | None
    compute_ms: float | None
    batch_size: float | None


class SeriesPoint(Traffic):
    time: Time


class Series(TypedDict):
    model: str
    version: int | None
    period: Period
    step_seconds: int
    # Those with any traffic in the period.
    versions: list[int]
    total: Traffic
    points: list[SeriesPoint]


def sees_all(_model: str) -> bool:
    return True


def record() -> None:
    """A step of the control loop."""
    fold_counts(shared_redis())


def recent_traffic() -> dict[str, Traffic]:
    """The last `RECENT_SECONDS` of each model that had any."""
    points = RECENT_SECONDS // RINGS["hour"][0]
    window = read_series(shared_redis(), "hour", sees_all, points)
    models: defaultdict[str, list[Counts]] = defaultdict(list)
    for version, counts in window.versions.items():
        models[version.partition("@")[0]] += counts
    seconds = window.now - window.start
    return {model: traffic_of(total(counts), seconds) for model, counts in models.items()}


def series(model: str, period: Period = "hour", version: int | None = None) -> Series:
    """Of one version, or of all of the model's together. The last point is still growing."""
    window = read_series(shared_redis(), period, lambda name: name.startswith(f"{model}@"))
    rings = {int(name.partition("@")[2]): ring for name, ring in window.versions.items()}
    chosen = [ring for number, ring in rings.items() if version in (None, number)]
    sums = [total(ring[at] for ring in chosen) for at in range(RINGS[period][1])]
    points: list[SeriesPoint] = []
    for at, counts in enumerate(sums):
        start = window.start + at * window.step
        # Counts come about once a second, so over a shorter time a rate would be mostly noise.
        seconds = min(window.step, max(window.now - start, 2))
        points.append({"time": time_text(start), **traffic_of(counts, seconds)})
    return {
        "model": model,
        "version": version,
        "period": period,
        "step_seconds": window.step,
        "versions": sorted(rings),
        "total": traffic_of(total(sums), window.now - window.start),
        "points": points,
    }


def traffic_of(counts: Counts, seconds: float) -> Traffic:
    errors = counts.rejected + counts.failed
    items = counts.ok + errors
    return {
        "items": items,
        "items_per_second": items / seconds,
        "errors": errors,
        "failed": counts.failed,
        "error_rate": _mean(errors, items),
        "refused": counts.refused,
        "queue_ms": _mean(counts.queue_microseconds / 1000, counts.started),
        "compute_ms": _mean(counts.compute_microseconds / 1000, counts.batches),
        "batch_size": _mean(counts.batched, counts.batches),
    }


def time_text(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _mean(amount: float, count: int) -> float | None:
    return amount / count if count else None
