"""Lays out a traffic series as stacked bars, for parts/chart.html to draw in SVG."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Literal, NamedTuple

from batchline.core.formatting import amount, duration
from inference.observability.traffic import Series, SeriesPoint

Measure = Callable[[SeriesPoint], float | None]


class Layer(NamedTuple):
    """One measure of a stacked chart, with all of its bars as one SVG path."""

    label: str
    colour: str
    path: str


class Chart(NamedTuple):
    """A stacked bar chart, in which a point is one unit wide and the plot is 100 units high."""

    title: str
    layers: list[Layer]
    # From top to bottom, and from left to right.
    marks: list[str]
    times: list[str]
    # One for each point; empty where nothing happened.
    tips: list[str]


def charts(series: Series) -> list[Chart]:
    """Return the charts of throughput, the percentiles of three times, and batch size."""

    def rate(share: Callable[[float], float]) -> Measure:
        return lambda point: point["items_per_second"] * share(point["error_rate"] or 0)

    throughput = [
        ("succeeded", "first", rate(lambda errors: 1 - errors)),
        ("errors", "bad", rate(lambda errors: errors)),
    ]

    def times(title: str, kind: Literal["latency", "queue", "compute"]) -> Chart:
        measures: list[tuple[str, str, Measure]] = [
            ("p50", "first", lambda point: point[kind]["p50_ms"]),
            ("p95", "second", lambda point: point[kind]["p95_ms"]),
            ("p99", "warn", lambda point: point[kind]["p99_ms"]),
        ]
        return _chart(series, title, measures, duration, nested=True)

    size: list[tuple[str, str, Measure]] = [("items", "second", lambda point: point["batch_size"])]
    return [
        _chart(series, "Items a second", throughput, amount),
        times("Latency", "latency"),
        _chart(series, "Batch size", size, amount),
        times("Queue time", "queue"),
        times("Compute time", "compute"),
    ]


def _chart(
    series: Series,
    title: str,
    measures: Sequence[tuple[str, str, Measure]],
    write: Callable[[float], str],
    nested: bool = False,
) -> Chart:
    """Lay out measures that add up or, if `nested`, of which each includes the one before."""
    points = series["points"]
    stacks = [[measure(point) or 0 for _, _, measure in measures] for point in points]
    edges = [[0, *(stack if nested else accumulate(stack))] for stack in stacks]
    top = round_up(max(edge[-1] for edge in edges))
    layers = []
    for level, (label, colour, _) in enumerate(measures):
        bars = (
            f"M{at} {100 - 100 * edge[level] / top:.2f}v{-height:.2f}h1v{height:.2f}z"
            for at, edge in enumerate(edges)
            if (height := 100 * (edge[level + 1] - edge[level]) / top)
        )
        layers.append(Layer(label, colour, "".join(bars)))
    style = "%a %H:%M" if series["period"] == "week" else "%H:%M"
    times = [datetime.fromisoformat(point["time"]).strftime(style) for point in points]
    tips = [
        f"{time}: " + ", ".join(f"{write(v)} {m[0]}" for v, m in zip(stack, measures, strict=True))
        if any(stack)
        else ""
        for time, stack in zip(times, stacks, strict=True)
    ]
    marks = [write(top), write(top / 2), "0"]
    return Chart(title, layers, marks, [times[0], times[len(times) // 2], "now"], tips)


def round_up(value: float) -> float:
    """Round up to a number whose half is round too, for the marks of the axis."""
    if not value:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * times for times in (1, 2, 3, 4, 6, 8, 10) if unit * times >= value * 0.9999)
