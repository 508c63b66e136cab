"""Lays out a column's two distributions, and a score over time, for the drift page."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from batchline.core.formatting import percent
from inference.admin.charts import Chart, Layer, round_up
from inference.quality.drift.comparison import Distribution
from inference.quality.drift.watch import DriftPoint

_HOUR = timedelta(hours=1)
_LEAST_HOURS = 24


class BarPair(NamedTuple):
    """A group of values, with its share in the reference and in the log, and each bar's width."""

    label: str
    shares: list[str]
    widths: list[str]


def bar_pairs(distribution: Distribution) -> list[BarPair]:
    """Return a pair for each group of values, and one for the gaps if either side has any."""
    gaps = distribution["gaps"]
    groups = [
        (bar["label"], [bar["reference"] * (1 - gaps[0]), bar["logged"] * (1 - gaps[1])])
        for bar in distribution["bars"]
    ]
    groups += [("(missing)", gaps)] if any(gaps) or not groups else []
    longest = max(max(shares) for _, shares in groups) or 1
    return [
        BarPair(label, [*map(percent, shares)], [f"{100 * s / longest:.1f}" for s in shares])
        for label, shares in groups
    ]


def score_chart(title: str, points: Sequence[DriftPoint], now: datetime) -> Chart:
    """Return a bar for each hour since the first point, and for a day at least."""
    by_age = {(now - datetime.fromisoformat(point["time"])) // _HOUR: point for point in points}
    count = max(max(by_age, default=0) + 1, _LEAST_HOURS)
    top = round_up(max((point["score"] for point in points), default=0) or 0.2)
    hours = [by_age.get(count - 1 - at) for at in range(count)]
    layers = [
        Layer(
            label,
            colour,
            "".join(
                f"M{at} 100v{-height:.2f}h1v{height:.2f}z"
                for at, point in enumerate(hours)
                if point and point["drifted"] is drifted
                if (height := max(100 * point["score"] / top, 1))
            ),
        )
        for label, colour, drifted in (("stable", "first", False), ("drifted", "bad", True))
    ]
    times = [f"{now - (count - 1 - at) * _HOUR:%b %d %H}:00" for at in range(count)]
    tips = [f"{t}: {p['score']:.2f}" if p else "" for t, p in zip(times, hours, strict=True)]
    marks = [f"{top:g}", f"{top / 2:g}", "0"]
    return Chart(title, layers, marks, [times[0], times[count // 2], "now"], tips)
