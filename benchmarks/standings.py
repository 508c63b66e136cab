"""The results of `speed` as tables, and as ratios beside their targets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import bare, servers
from benchmarks.markdown import number, spread, table
from benchmarks.report import Rule, Target, must_and_aim
from benchmarks.rounds import Result

TITLES = {row: title for file in servers.files().values() for row, title in file.ROWS.items()}
TITLES[bare.ROW] = bare.TITLE
OURS = [*servers.files()["batchline"].ROWS]
# batchline with one thing changed. These rows are in the full tables alone.
VARIANTS = [
    row
    for name, file in servers.files().items()
    if name.startswith("batchline_")
    for row in file.ROWS
]
_PEERS = [row for row in TITLES if row not in (*OURS, *VARIANTS, bare.ROW)]
_GROUPS = {"the best peer": _PEERS}


class _Goal(NamedTuple):
    """Bounds on `row`'s figure divided by that of `other`: a row, or the best of a group."""

    workload: str
    connections: int
    row: str
    other: str
    rule: Rule
    must: float | None
    aim: float | None = None


_GOALS = [
    _Goal("tiny", 64, "v2", "mosec", "at least", 1, 1.3),
    _Goal("tiny", 64, "v2-canary", "v2", "at least", 0.85, 0.95),
    _Goal("tiny", 64, "v2-traced", "v2", "at least", 0.85, 0.95),
    _Goal("tiny", 64, "drf", "triton", "at least", 0.6, 1),
    _Goal("tiny", 64, "drf", "django", "at least", 10, 20),
    _Goal("tiny", 1, "v2", "mlserver", "at most", 1.5, 1),
    _Goal("tiny", 1, "drf", "django", "at most", 1 / 3),
    _Goal("rows", 16, "v2", "the best peer", "at least", 0.7, 1.1),
    _Goal("image", 8, "v2", "the best peer", "at least", 0.85, 1.1),
    _Goal("wide", 64, "v2", "the best peer", "at least", 1.1, 1.3),
    _Goal("wide", 64, "v2", "bare", "at least", 0.75, 0.9),
    _Goal("wide", 64, "drf", "v2", "at least", 0.85, 0.95),
    _Goal("wide", 64, "v2", "v2-unbatched", "at least", 2),
    _Goal("wide", 64, "drf", "drf-unbatched", "at least", 2),
    _Goal("minilm", 32, "v2", "bare", "at least", 0.9),
    _Goal("minilm", 32, "v2", "the best peer", "above", None, 1),
    _Goal("resnet", 32, "v2", "bare", "at least", 0.9),
    _Goal("resnet", 32, "v2", "the best peer", "above", None, 1),
]

# By workload and connections.
Columns = dict[tuple[str, int], list[Result]]


def ranked(results: Sequence[Result]) -> Columns:
    """The best first, in each column."""
    columns: Columns = {(each.workload, each.connections): [] for each in results}
    for each in sorted(results, key=lambda each: -each.merit(each.figure)):
        columns[each.workload, each.connections].append(each)
    return columns


def unit(connections: int) -> str:
    return "median ms" if connections == 1 else "items/s"


def summary(columns: Columns) -> str:
    """Each row's best figure in each column."""

    def text(row: str, column: list[Result]) -> str:
        figures = (number(r.figure) + " (JSON)" * r.as_json for r in column if r.row == row)
        return next(figures, "")

    measured = {each.row for column in columns.values() for each in column}
    rows = [row for row in (*OURS, *_PEERS, bare.ROW) if row in measured]
    head = [f"`{name}` x{n}, {unit(n)}" for name, n in columns]
    body = [[TITLES[row], *(text(row, column) for column in columns.values())] for row in rows]
    return table(["server", *head], body)


def details(columns: Columns, titles: dict[str, str]) -> Iterator[str]:
    """A table for each column."""
    for (name, n), column in columns.items():
        head = [
            f"`{name}` x{n}",
            "items/s",
            "p50, ms",
            "p99, ms",
            "CPU µs an item",
            "MB",
            "settings",
        ]
        yield table(head, ([titles[result.row], *_line(result)] for result in column))


def _line(result: Result) -> list[str]:
    figures = [
        [value for one in result.rounds if (value := getattr(one, field)) is not None]
        for field in ("items_per_second", "p50_ms", "p99_ms", "cpu_us", "megabytes")
    ]
    settings = ", ".join(filter(None, [str(result.tuning), "JSON" * result.as_json]))
    return [*(spread(each) if each else "" for each in figures), settings]


def targets(columns: Columns) -> Iterator[Target]:
    """Those whose two sides were measured."""
    for goal in _GOALS:
        column = columns.get((goal.workload, goal.connections), [])
        ours = [each for each in column if each.row == goal.row]
        theirs = [each for each in column if each.row in _GROUPS.get(goal.other, [goal.other])]
        if ours and theirs:
            other = TITLES[theirs[0].row] + f", {goal.other}" * (goal.other in _GROUPS)
            where = f"`{goal.workload}` x{goal.connections}"
            what = f"{where}: {TITLES[goal.row]} ÷ {other}"
            ratio = ours[0].figure / theirs[0].figure
            yield from must_and_aim(what, ratio, goal.rule, goal.must, goal.aim)
