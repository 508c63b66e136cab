"""Lays out a traffic series as stacked bars, for parts/chart.html to draw in SVG."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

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
    """Return the charts of throughput, latency and batch size."""

    def rate(share: Callable[[float], float]) -> Measure:
        return lambda point: point["items_per_second"] * share(point["error_rate"] or 0)

    throughput = [
        ("succeeded", "first", rate(lambda errors: 1 - errors)),
        ("errors", "bad", rate(lambda errors: errors)),
    ]
    latency: list[tuple[str, str, Measure]] = [
        ("compute", "first", lambda point: point["compute_ms"]),
        ("queue", "warn", lambda point: point["queue_ms"]),
    ]
    size: list[tuple[str, str, Measure]] = [("items", "second", lambda point: point["batch_size"])]
    return [
        _chart(series, "Items a second", throughput, amount),
        _chart(series, "Latency", latency, duration),
        _chart(series, "Batch size", size, amount),
    ]


def _chart(
    series: Series,
    title: str,
    measures: Sequence[tuple[str, str, Measure]],
    write: Callable[[float], str],
) -> Chart:
    points = series["points"]
    stacks = [[measure(point) or 0 for _, _, measure in measures] for point in points]
    top = round_up(max(map(sum, stacks)))
    layers = []
    for level, (label, colour, _) in enumerate(measures):
        bars = (
            f"M{at} {100 - 100 * sum(stack[:level]) / top:.2f}v{-100 * stack[level] / top:.2f}"
            f"h1v{100 * stack[level] / top:.2f}z"
            for at, stack in enumerate(stacks)
            if stack[level]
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
