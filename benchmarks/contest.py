"""One workload on every server: start each tuning, keep the best of a trial, and measure those."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import bare, rounds, servers, wrk
from benchmarks.report import progress
from benchmarks.rounds import Cell, Result
from benchmarks.servers import Server, ServerFile
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from workers.runtimes.base import usable_cores

_WARM_SECONDS = 0.3
_TRIAL_SECONDS = 0.5
# Tunings within this share of the best get a second trial, since one is noisy.
_CLOSE = 0.2


def hold(
    rows: Sequence[str],
    each: Prepared,
    connections: Sequence[int],
    folder: Path,
    count: int,
    seconds: float,
) -> list[Result]:
    """A result for each row and number of connections, of `count` rounds.

    On one connection a row that can batch has two: its best with batching off, and on.
    """
    with ExitStack() as running:
        cells = []
        if bare.ROW in rows:
            cells += _best([cell for n in connections for cell in bare.cells(each, n)])
        for name, file in servers.files().items():
            if file.ROWS.keys() & rows:
                cells += _enter(file, rows, each, connections, folder / name, running)
        for n in connections:
            # One connection is paced by its own replies, and a median needs fewer of them.
            alike = [cell for cell in cells if cell.result.connections == n]
            rounds.measure(alike, count, seconds / 2 if n == 1 else seconds)
    return [cell.result for cell in cells]


def _enter(
    file: ServerFile,
    rows: Sequence[str],
    each: Prepared,
    connections: Sequence[int],
    folder: Path,
    running: ExitStack,
) -> list[Cell]:
    """The best cells of one kind of server. Only the servers behind them are left running."""
    tunings = file.tunings(each)
    owners = {tuning: running.enter_context(ExitStack()) for tuning in tunings}

    def start(tuning: Tuning) -> Server:
        home = folder.with_name(f"{folder.name}-{tunings.index(tuning)}")
        home.mkdir()
        server = owners[tuning].enter_context(file.serve(each, tuning, home))
        with rounds.awake(server):
            for route in server.routes:
                if route.row in rows:
                    wrk.check(route, each)
        return server

    progress(f"Starting {folder.name} for {each.name}, in {len(tunings)} tunings")
    with ThreadPoolExecutor(usable_cores()) as pool:
        started = list(pool.map(start, tunings))
    best = _best(
        [
            rounds.served(server, route, each, n, tuning)
            for tuning, server in zip(tunings, started, strict=True)
            for route in server.routes
            if route.row in rows
            for n in connections
        ]
    )
    for tuning in owners.keys() - {cell.result.tuning for cell in best}:
        owners[tuning].close()
    return best


def _best(cells: Sequence[Cell]) -> list[Cell]:
    """Warm every cell, and choose among those that compete for one place in the table."""
    places: dict[tuple[str, int, bool], list[Cell]] = {}
    for cell in cells:
        cell.run(_WARM_SECONDS)
        result = cell.result
        lone = result.connections == 1
        places.setdefault(
            (result.row, result.connections, lone and result.tuning.batching), []
        ).append(cell)
    return [_winner(rivals) for rivals in places.values()]


def _winner(rivals: list[Cell]) -> Cell:
    merits = dict.fromkeys(rivals, 0.0)
    for _ in range(2):
        if len(merits) > 1:
            for cell in merits:
                one = rounds.run(cell, _TRIAL_SECONDS, "trial")
                merits[cell] += cell.result.merit(cell.result.figure_of(one))
            top = max(merits.values())
            merits = {c: m for c, m in reversed(merits.items()) if top - m <= _CLOSE * abs(top)}
    return max(merits, key=merits.__getitem__)
