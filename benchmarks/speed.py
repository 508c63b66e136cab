"""batchline beside other servers, on the same ONNX files in the same run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import click

from benchmarks import rounds as measuring
from benchmarks import servers, stacks, startup, workloads
from benchmarks.report import Report, Target, benchmark, spread, table
from benchmarks.rounds import Cell

_FILES = servers.files()
_TITLES = {row: title for file in _FILES.values() for row, title in file.ROWS.items()}
# A workload and its connections; a row, and the row that its figure is divided by.
_RATIOS: list[tuple[str, int, str, str, Literal["at least", "at most"], float]] = [
    ("tiny", 64, "drf", "django", "at least", 8),
    ("tiny", 64, "v2", "mlserver", "at least", 3),
    ("tiny", 1, "drf", "django", "at most", 1 / 3),
    ("wide", 64, "drf", "drf-unbatched", "at least", 2),
    ("wide", 64, "v2", "v2-unbatched", "at least", 2),
]

Cells = dict[tuple[str, str, int], Cell]


def _several(flag: str, choices: Sequence[str]) -> Callable[[Any], Any]:
    def split(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        chosen = dict.fromkeys(text.split(","))
        return [click.Choice(choices).convert(name, option, context) for name in chosen]

    return click.option(
        flag, f"{flag[2:-1]}_names", default=",".join(choices), callback=split, metavar="A,B"
    )


@benchmark("speed")
@_several("--servers", list(_TITLES))
@_several("--workloads", workloads.names())
@click.option("--connections", type=click.IntRange(1), help="In place of each workload's own.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=3, help="Of load, a cell and round.")
@click.option("--startup/--no-startup", "with_startup", default=True, help="Also time `up`.")
def command(
    server_names: list[str],
    workload_names: list[str],
    connections: int | None,
    rounds: int,
    seconds: int,
    with_startup: bool,
) -> Report:
    """Measure requests a second and latency with wrk, checking the answers."""
    with stacks.scratch() as folder:
        # First, while no other process shares its pages and so lowers its PSS.
        started = startup.measure(folder, rounds) if with_startup else Report([])
        prepared = {name: workloads.prepare(name, folder) for name in workload_names}
        with ExitStack() as running:
            cells = [
                Cell(server, route, prepared[route.workload], count)
                for server in _start(server_names, list(prepared.values()), folder, running)
                for route in server.routes
                for count in (
                    [connections] if connections else prepared[route.workload].workload.connections
                )
            ]
            cells.sort(
                key=lambda cell: (workload_names.index(cell.workload.name), cell.connections)
            )
            measuring.measure(cells, rounds, seconds)
    best = measuring.best(cells)
    columns = list(dict.fromkeys((cell.workload.name, cell.connections) for cell in cells))
    legend = f"The median of {rounds} rounds of {seconds} s, with the lowest and highest."
    return Report(
        [legend, _table(best, server_names, columns), *started.blocks],
        [*_targets(best), *started.targets],
    )


def _start(
    rows: Sequence[str], prepared: Sequence[workloads.Prepared], folder: Path, running: ExitStack
) -> Iterator[servers.Server]:
    for name, file in _FILES.items():
        if wanted := [row for row in rows if row in file.ROWS]:
            (folder / name).mkdir()
            yield running.enter_context(file.serve(wanted, prepared, folder / name))


def _table(best: Cells, rows: Sequence[str], columns: Sequence[tuple[str, int]]) -> str:
    def text(cell: Cell | None) -> str:
        if cell is None:
            return ""
        as_json = cell.workload.workload.binary and not cell.route.wire.binary
        return ", ".join(
            filter(None, [spread(cell.figures), cell.route.settings, "JSON" * as_json])
        )

    head = [f"`{name}` x{n}, {'median ms' if n == 1 else 'requests/s'}" for name, n in columns]
    body = [[_TITLES[row], *(text(best.get((row, *key))) for key in columns)] for row in rows]
    return table(["server", *head], body)


def _targets(best: Cells) -> Iterator[Target]:
    for name, connections, row, other, rule, bound in _RATIOS:
        ours, theirs = best.get((row, name, connections)), best.get((other, name, connections))
        if ours and theirs:
            what = f"`{name}` x{connections}: {_TITLES[row]} ÷ {_TITLES[other]}"
            yield Target(what, ours.figure / theirs.figure, rule, bound)


if __name__ == "__main__":
    command()
