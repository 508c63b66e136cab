"""Draws the results of `speed`: a panel of bars for each column of its table."""

from collections.abc import Iterator

from benchmarks import bare, chart
from benchmarks.markdown import number
from benchmarks.rounds import Result
from benchmarks.standings import OURS, TITLES, VARIANTS, Columns, unit


def draw(columns: Columns) -> str:
    """Return an SVG picture. A bar is the median round, and its line spans all the rounds."""
    panels = [list(_panel(name, n, column)) for (name, n), column in columns.items()]
    return chart.picture("batchline beside other model servers", panels)


def _panel(name: str, connections: int, column: list[Result]) -> Iterator[str]:
    """An element a line. The bare loop is only named: its bar could flatten all the others."""
    best: dict[str, Result] = {}
    for result in column:
        if result.row not in VARIANTS:
            best.setdefault(result.row, result)
    limit = best.pop(bare.ROW, None)
    note = f"{unit(connections)}, {'lower' if connections == 1 else 'higher'} is better"
    note += f"; a bare loop: {number(limit.figure)}" if limit else ""
    yield chart.title(f"{name} x{connections}", note)
    longest = max((max(result.figures) for result in best.values()), default=1)
    for line, result in enumerate(best.values(), 1):
        figures = (min(result.figures), result.figure, max(result.figures))
        shares = [figure / longest for figure in figures]
        value = number(result.figure) + " (JSON)" * result.as_json
        yield chart.bar(line, TITLES[result.row], value, shares, result.row in OURS)
