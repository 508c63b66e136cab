"""Keeps each version's recent counts over time, in ring buffers that expire when idle."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import msgspec
import redis

from batchline.store.keys import PREFIX
from batchline.store.scripts import Script
from batchline.store.telemetry.percentiles import Bins

FORMAT = 2
Period = Literal["hour", "day", "week"]
# The seconds that a point covers, and the number of points.
RINGS: dict[Period, tuple[int, int]] = {"hour": (30, 120), "day": (900, 96), "week": (7200, 84)}

_FOLD = Script("series")
_KEEP_SECONDS = max(step * size for step, size in RINGS.values())


class Counts(NamedTuple):
    """What a version counted in one point of time. The order is that of `series.lua`'s columns."""

    ok: int = 0
    # Invalid or cancelled: the caller's doing.
    rejected: int = 0
    failed: int = 0
    refused: int = 0
    started: int = 0
    queue_microseconds: int = 0
    batches: int = 0
    batched: int = 0
    compute_microseconds: int = 0
    # The time of whole turns, translators included, divided by the turns that can run at once.
    worker_microseconds: int = 0


class SeriesWindow(NamedTuple):
    """Each version's points of `step` seconds from `start` to `now`, on Redis's clock."""

    start: int
    step: int
    now: float
    versions: dict[str, list[Counts]]
    # The same points' durations.
    bins: dict[str, list[Bins]]


class _Point(msgspec.Struct, array_like=True):
    format: int = FORMAT
    slot: int = 0
    counts: Counts = msgspec.field(default_factory=Counts)
    # A point of format 1 has none.
    bins: dict[int, int] = {}


_EMPTY = _Point()
_decode_point = msgspec.msgpack.Decoder(_Point).decode


def total(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))


def fold_counts(client: redis.Redis) -> float:
    """Add what was counted since the last call to the current points, and return the time."""
    args = {"rings": list(RINGS.values()), "keep": _KEEP_SECONDS, "format": FORMAT}
    now, left = _FOLD.run(client, args)
    rest = args | {"up_to": now}
    while left:
        now, left = _FOLD.run(client, rest)
    return int(now) / 1000


def read_series(
    client: redis.Redis, period: Period, wanted: Callable[[str], bool], points: int | None = None
) -> SeriesWindow:
    """Return the period, or its last `points`, for each wanted `model@number` with counts."""
    now = fold_counts(client)
    step, size = RINGS[period]
    last = int(now) // step
    slots = range(last - (points or size) + 1, last + 1)
    active: Any = client.zrangebyscore(f"{PREFIX}active", slots[0] * step, "+inf")
    versions = [name for name in map(bytes.decode, active) if wanted(name)]
    fields = [f"{step}:{slot % size}" for slot in slots]
    pipeline = client.pipeline(transaction=False)
    for version in versions:
        pipeline.hmget(f"{PREFIX}series:{version}", fields)
    rings = zip(versions, pipeline.execute(), strict=True)
    found = {version: list(map(_point_at, slots, ring)) for version, ring in rings}
    counts = {version: [point.counts for point in ring] for version, ring in found.items()}
    bins: dict[str, list[Bins]] = {v: [point.bins for point in ring] for v, ring in found.items()}
    return SeriesWindow(slots[0] * step, step, now, counts, bins)


def lately_active(client: redis.Redis, seconds: float) -> list[str]:
    """Return each `model@number` that has counted anything in the last `seconds`."""
    active: Any = client.zrangebyscore(f"{PREFIX}active", fold_counts(client) - seconds, "+inf")
    return [name.decode() for name in active]


def _point_at(slot: int, packed: bytes | None) -> _Point:
    """Decode a point. Return zeros if its place in the ring buffer holds an older one."""
    point = _decode_point(packed) if packed else _EMPTY
    return point if point.slot == slot else _EMPTY
