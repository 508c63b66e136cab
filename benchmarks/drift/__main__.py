"""False alarms and missed shifts in windows of 1,000 rows, and the time that a large log takes."""

import click

from benchmarks import BenchmarkFailed
from benchmarks.drift import large_log
from benchmarks.drift.tables import Flights, MadeUp
from benchmarks.drift.windows import Windows
from benchmarks.markdown import number, table
from benchmarks.report import Report, Target, benchmark, progress

_WINDOWS, _ROWS = 200, 1_000_000


@benchmark("drift")
@click.option("--changed", type=click.IntRange(20), default=100, help="Windows for each change.")
def command(changed: int) -> Report:
    """Judge windows of a made-up table and of New York's flights, and then a million rows."""
    try:
        sources: list[MadeUp | Flights] = [MadeUp(), Flights()]
    except ModuleNotFoundError as error:
        raise BenchmarkFailed(f"needs {error.name}; run it with .venv-heavy/bin/python") from error
    lines, alarms, moved, taken = [], [], [], []
    for source in sources:
        for rows in (1000, 20_000):
            progress(f"{source.name}, with an example of {rows:,} rows")
            windows = Windows(source, rows)
            own, new = (windows.false_alarms(_WINDOWS, each) for each in (True, False))
            alarms += [own, new]
            moved.append(windows.moved(changed))
            taken.append(windows.taken_over(changed))
            found = (f"{each.share:.0%}{each.worst}" for each in (moved[-1], taken[-1]))
            lines.append((source.name, f"{rows:,}", str(own), str(new), *found))
    head = (
        "table, 20 columns",
        "rows in the reference",
        f"alarms in {_WINDOWS} windows of its rows",
        f"alarms in {_WINDOWS} windows of new rows",
        "half a standard deviation, found",
        "a category of 20%, found",
    )
    part, whole = runs = list(large_log.runs(_ROWS))
    costs = [(f"{r.rows:,}", number(r.seconds), number(r.peak_bytes / 2**20)) for r in runs]
    least_moved, least_taken = (100 * min(f.share for f in each) for each in (moved, taken))
    growth = whole.peak_bytes / part.peak_bytes
    return Report(
        [table(head, lines), table(("logged rows", "`batchline drift`, s", "peak MiB"), costs)],
        [
            Target(f"the most alarms in {_WINDOWS} unchanged windows", max(alarms), "at most", 2),
            Target("half a standard deviation: least found", least_moved, "at least", 95, "%"),
            Target("a category of 20%: least found", least_taken, "at least", 95, "%"),
            Target(f"the drift of {_ROWS:,} rows", whole.seconds, "at most", 10, " s"),
            Target(f"{_ROWS:,} rows ÷ {part.rows:,}: memory", growth, "at most", 1.2),
        ],
    )


if __name__ == "__main__":
    command()
