"""Reports throughput, errors, latency and batch size, for the last minutes or as a series."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import TypedDict

from batchline.store.telemetry.percentiles import LATENCY, MODEL_CALL, QUEUE_WAIT, Bins, Percentiles
from batchline.store.telemetry.series import (
    RINGS,
    Counts,
    Period,
    SeriesWindow,
    fold_counts,
    read_series,
    total,
)
from registry.queries.describe import Time
from registry.redis_client import shared_redis

RECENT_SECONDS = 300

# Takes a model's name, and returns whether the caller may see that model.
MaySee = Callable[[str], bool]
# What one version counted in one step of a series.
_Step = tuple[Counts, Bins]


class Traffic(TypedDict):
    """The traffic of one span of time.

    `errors` counts every item that ended in an error; `failed` leaves out invalid and cancelled
    items. `refused` counts requests. `latency` is of the requests whose callers waited, `queue`
    of an item's wait, and `compute` of one call of the model. Those in `_ms` are means.
    """

    items: int
    items_per_second: float
    errors: int
    failed: int
    error_rate: float | None
    refused: int
    latency: Percentiles
    queue: Percentiles
    compute: Percentiles
    queue_ms: float | None
    compute_ms: float | None
    batch_size: float | None


class VersionTraffic(Traffic):
    """The traffic of one version of a model."""

    version: int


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
    by_version: list[VersionTraffic]
    points: list[SeriesPoint]


def sees_all(_model: str) -> bool:
    """Allow every model. This is the `MaySee` of a caller with no restriction."""
    return True


def record() -> None:
    """Add the latest counts to the time series. The control loop calls this regularly."""
    fold_counts(shared_redis())


def recent_traffic() -> dict[str, tuple[Traffic, list[VersionTraffic]]]:
    """Return the traffic of the last `RECENT_SECONDS`, of each model and its versions."""
    points = RECENT_SECONDS // RINGS["hour"][0]
    window = read_series(shared_redis(), "hour", sees_all, points)
    seconds, recent = window.now - window.start, {}
    for model, rings in _rings_by_model(window).items():
        steps = (step for ring in rings.values() for step in ring)
        recent[model] = traffic_of(steps, seconds), _by_version(rings, seconds)
    return recent


def series(model: str, period: Period = "hour", version: int | None = None) -> Series:
    """Return the series of one version, or of all of a model's versions together.

    The last point covers a step that has not ended yet.
    """
    window = read_series(shared_redis(), period, lambda name: name.startswith(f"{model}@"))
    rings, elapsed = _rings_by_model(window)[model], window.now - window.start
    chosen = {number: ring for number, ring in rings.items() if version in (None, number)}
    points: list[SeriesPoint] = []
    for at in range(RINGS[period][1]):
        start = window.start + at * window.step
        # Counts come about once a second, so over a shorter time a rate would be mostly noise.
        seconds = min(window.step, max(window.now - start, 2))
        steps = (ring[at] for ring in chosen.values())
        points.append({"time": time_text(start), **traffic_of(steps, seconds)})
    return {
        "model": model,
        "version": version,
        "period": period,
        "step_seconds": window.step,
        "versions": sorted(rings),
        "total": traffic_of((step for ring in chosen.values() for step in ring), elapsed),
        "by_version": _by_version(chosen, elapsed),
        "points": points,
    }


def traffic_of(steps: Iterable[_Step], seconds: float) -> Traffic:
    """Turn what was counted in a span of `seconds` into rates, percentiles and means."""
    counted = [step for step in steps if step[1] or any(step[0])]
    counts, bins = total(counts for counts, _ in counted), Counter[int]()
    for _, more in counted:
        bins.update(more)
    errors = counts.rejected + counts.failed
    items = counts.ok + errors
    return {
        "items": items,
        "items_per_second": items / seconds,
        "errors": errors,
        "failed": counts.failed,
        "error_rate": _mean(errors, items),
        "refused": counts.refused,
        "latency": LATENCY.percentiles(bins),
        "queue": QUEUE_WAIT.percentiles(bins),
        "compute": MODEL_CALL.percentiles(bins),
        "queue_ms": _mean(counts.queue_microseconds / 1000, counts.started),
        "compute_ms": _mean(counts.compute_microseconds / 1000, counts.batches),
        "batch_size": _mean(counts.batched, counts.batches),
    }


def time_text(seconds: float) -> str:
    """Format a Unix time as ISO 8601 in UTC."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _rings_by_model(window: SeriesWindow) -> defaultdict[str, dict[int, list[_Step]]]:
    models: defaultdict[str, dict[int, list[_Step]]] = defaultdict(dict)
    for version, counts in window.versions.items():
        model, _, number = version.partition("@")
        models[model][int(number)] = list(zip(counts, window.bins[version], strict=True))
    return models


def _by_version(rings: dict[int, list[_Step]], seconds: float) -> list[VersionTraffic]:
    return [{"version": number, **traffic_of(rings[number], seconds)} for number in sorted(rings)]


def _mean(amount: float, count: int) -> float | None:
    return amount / count if count else None
