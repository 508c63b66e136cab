"""Lays out a pipeline's graph from top to bottom, for `parts/graph.html` to draw."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from django.utils.text import Truncator

from batchline.core.errors import BatchlineError
from batchline.core.names import parse_ref
from batchline.core.pipelines.graph import Graph, Join
from batchline.store.connection import REDIS_ERRORS
from batchline.store.telemetry.counters import read_counts
from batchline.store.telemetry.step_counters import step_figures
from registry.admin.pages import url_of
from registry.models import ModelVersion
from registry.redis_client import shared_redis
from registry.teams.reach import Reach
from registry.versions.resolve import find_version

_WIDTH, _HEIGHT, _END_HEIGHT = 220, 78, 34
_GAP, _LANE, _ROW_GAP = 24, 12, 44
# No step can have these names.
_REQUEST, _OUTPUT = "", "."


@dataclass(eq=False)
class Box:
    """A box of the drawing: a step, the request or the output.

    A box with no title is a spacer that lets an edge pass through a row.
    """

    title: str = ""
    row: int = 0
    width: int = _LANE
    height: int = _HEIGHT
    x: int = 0
    y: int = 0
    joins: str = ""
    version: str = ""
    url: str = ""
    figures: str = ""
    errors: int = 0

    @property
    def middle(self) -> int:
        return self.x + self.width // 2


def drawing(version: ModelVersion, reach: Reach) -> dict[str, Any] | None:
    """Return the boxes and edges of a pipeline's graph, or None if the version is no pipeline."""
    graph = version.inspection.graph
    if graph is None:
        return None
    boxes = _boxes(graph, _counts(version), reach)
    joins = [(s.name, j, j is s.triggers) for s in graph.steps for j in (s.inputs, s.triggers)]
    routes, edges = [], []
    for name, join, triggers in [*joins, (_OUTPUT, graph.output, False)]:
        for selection in join.selections:
            start, end = boxes[selection.source.step], boxes[name]
            routes.append([start, *(Box(row=row) for row in range(start.row + 1, end.row)), end])
            tensors = "all" if selection.whole else ", ".join(selection.tensors)
            renames = "".join(f"; {old} as {new}" for old, new in selection.renames.items())
            edges.append({"triggers": triggers, "title": f"{selection.source}: {tensors}{renames}"})
    width, height = _place(routes)
    for edge, route in zip(edges, routes, strict=True):
        into = sorted((r for r in routes if r[-1] is route[-1]), key=lambda r: r[-2].middle)
        rank = next(place for place, other in enumerate(into) if other is route)
        edge["path"] = _path(route, route[-1].x + _WIDTH * (rank + 1) // (len(into) + 1))
    size = {"width": width, "height": height}
    return size | {"boxes": boxes.values(), "edges": edges, "pinned": bool(graph.pins)}


def _counts(version: ModelVersion) -> Counter[str] | None:
    with suppress(*REDIS_ERRORS):
        return read_counts(shared_redis(), str(version)).get(str(version), Counter())
    return None


def _boxes(graph: Graph, counts: Counter[str] | None, reach: Reach) -> dict[str, Box]:
    boxes = {_REQUEST: Box("request", 0, _WIDTH, _END_HEIGHT)}
    for step in graph.steps:
        row = 1 + max((boxes[name].row for name in step.after), default=0)
        box = boxes[step.name] = Box(step.name, row, _WIDTH, version=graph.ref_of(step))
        triggers = _joined(step.triggers)
        box.joins = " ".join([_joined(step.inputs), triggers and f"triggers: {triggers}"]).strip()
        with suppress(BatchlineError):
            reach.check_model((ref := parse_ref(box.version)).model)
            found = find_version(ref)
            box.version, box.url = Truncator(str(found)).chars(30), url_of(found)
        if counts is not None:
            succeeded, box.errors, seconds = step_figures(counts, step.name)
            items = succeeded + box.errors
            box.figures = f"{items:,} item{'s' * (items != 1)}"
            box.figures += f", {seconds / items * 1000:,.1f} ms" if items else ""
    last = 1 + max(box.row for box in boxes.values())
    boxes[_OUTPUT] = Box("output", last, _WIDTH, _END_HEIGHT, joins=_joined(graph.output))
    return boxes


def _joined(join: Join) -> str:
    window = f" {join.window_ms:,} ms" if join.window_ms else ""
    return f"{join.kind}{window}" if len(join.selections) > 1 else ""


def _place(routes: list[list[Box]]) -> tuple[int, int]:
    """Position the boxes, and return the drawing's width and height.

    Rows are centred, and each box stands near the boxes above that lead to it.
    """
    above: dict[Box, list[Box]] = {routes[0][0]: []}
    for route in routes:
        for upper, lower in pairwise(route):
            above.setdefault(lower, []).append(upper)
    rows: list[list[Box]] = [[] for _ in range(1 + max(box.row for box in above))]
    for box in above:
        rows[box.row].append(box)
    widths = [sum(box.width + _GAP for box in row) - _GAP for row in rows]
    y = 1
    for row, width in zip(rows, widths, strict=True):
        x = 1 + (max(widths) - width) // 2
        for box in sorted(row, key=lambda box: fmean([b.middle for b in above[box]] or [0])):
            box.x, box.y = x, y
            x += box.width + _GAP
        y += row[0].height + _ROW_GAP
    return max(widths) + 2, y - _ROW_GAP + 1


def _path(route: list[Box], end_x: int) -> str:
    x, y = route[0].middle, route[0].y + route[0].height
    path = f"M{x} {y}"
    for box in route[1:]:
        to = end_x if box.title else box.middle
        bend = y + _ROW_GAP // 2
        path += f" C{x} {bend} {to} {bend} {to} {box.y - 6} V{box.y}"
        x, y = to, box.y + box.height
        path += "" if box.title else f" V{y}"
    return path
