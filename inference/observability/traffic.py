"""Reports throughput, errors, latency and batch size, for the last minutes or as a series."""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypedDict

from batchline.store.telemetry.series import RINGS, Counts, Period, fold_counts, read_series, total
from registry.queries.describe import Time
from registry.redis_client import shared_redis

RECENT_SECONDS = 300

# Takes a model's name, and returns whether the caller may see that model.
MaySee = Callable[[str], bool]


class Traffic(TypedDict):
    """The traffic of one span of time.

    `errors` counts every item that ended in an error; `failed` leaves out invalid and cancelled
    items. `refused` counts requests. `queue_ms` is the mean wait of an item, and `compute_ms` the
    mean time of one call of the model.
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
    """The traffic of the step of a series that starts at `time`."""

    time: Time


class Series(TypedDict):
    """The traffic of a model or one of its versions over a period, in steps of `step_seconds`."""

    model: str
    version: int | None
    period: Period
    step_seconds: int
    # The versions with any traffic in the period.
    versions: list[int]
    total: Traffic
    points: list[SeriesPoint]


def sees_all(_model: str) -> bool:
    """Allow every model. This is the `MaySee` of a caller with no restriction."""
    return True


def record() -> None:
    """Add the latest counts to the time series. The control loop calls this regularly."""
    fold_counts(shared_redis())


def recent_traffic() -> dict[str, Traffic]:
    """Return the traffic of the last `RECENT_SECONDS`, for each model that had any."""
    points = RECENT_SECONDS // RINGS["hour"][0]
    window = read_series(shared_redis(), "hour", sees_all, points)
    models: defaultdict[str, list[Counts]] = defaultdict(list)
    for version, counts in window.versions.items():
        models[version.partition("@")[0]] += counts
    seconds = window.now - window.start
    return {model: traffic_of(total(counts), seconds) for model, counts in models.items()}


def series(model: str, period: Period = "hour", version: int | None = None) -> Series:
    """Return the series of one version, or of all of a model's versions together.

    The last point covers a step that has not ended yet.
    """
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
    """Turn the counts of a span of `seconds` into rates and means."""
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
    """Format a Unix time as ISO 8601 in UTC."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _mean(amount: float, count: int) -> float | None:
    return amount / count if count else None
