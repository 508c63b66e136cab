"""One workload on every server: start each tuning, keep the best of a trial, and measure those."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from batchline.core.system.machine import usable_cores
from benchmarks import bare, rounds, wrk
from benchmarks.report import progress
from benchmarks.rounds import Cell, Result
from benchmarks.servers import Server, ServerFile
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared

_WARM_SECONDS = 0.2
_TRIAL_SECONDS = 0.5
# A short trial is noisy, so the tunings within this share of the best get a second one.
_CLOSE = 0.2


def hold(
    files: Mapping[str, ServerFile],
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
        owners: dict[Cell, ExitStack] = {}
        for server, tuning, owner in _start(files, rows, each, folder, running):
            for route, n in product(server.routes, connections):
                if route.row in rows:
                    owners[rounds.served(server, route, each, n, tuning)] = owner
        loops = [cell for n in connections if bare.ROW in rows for cell in bare.cells(each, n)]
        cells = _best([*owners, *loops])
        for owner in {*owners.values()} - {owners.get(cell) for cell in cells}:
            owner.close()
        for n in connections:
            alike = [cell for cell in cells if cell.result.connections == n]
            # A median settles sooner than a rate does.
            rounds.measure(alike, count, seconds / 2 if n == 1 else seconds)
    return [cell.result for cell in cells]


def _start(
    files: Mapping[str, ServerFile],
    rows: Sequence[str],
    each: Prepared,
    folder: Path,
    running: ExitStack,
) -> list[tuple[Server, Tuning, ExitStack]]:
    """A server for every tuning, its answers checked, with what stops it."""

    def start(file: ServerFile, tuning: Tuning, home: Path) -> tuple[Server, Tuning, ExitStack]:
        home.mkdir()
        owner = running.enter_context(ExitStack())
        server = owner.enter_context(file.serve(each, tuning, home))
        with rounds.awake(server):
            for route in server.routes:
                if route.row in rows:
                    wrk.check(route, each)
        return server, tuning, owner

    wanted = [
        (file, tuning, folder / f"{name}-{index}")
        for name, file in files.items()
        if file.ROWS.keys() & rows
        for index, tuning in enumerate(file.tunings(each))
    ]
    progress(f"Starting {len(wanted)} servers for {each.name}")
    # One more than the cores, since a server that is starting also waits.
    with ThreadPoolExecutor(usable_cores() + 1) as pool:
        return list(pool.map(lambda arguments: start(*arguments), wanted))


def _best(cells: Sequence[Cell]) -> list[Cell]:
    """Of the cells that compete for one place in the table, the winner, warm."""
    places: dict[tuple[str, int, bool], list[Cell]] = {}
    for cell in cells:
        result = cell.result
        apart = result.connections == 1 and result.tuning.batching
        places.setdefault((result.row, result.connections, apart), []).append(cell)
    return [_winner(rivals) for rivals in places.values()]


def _winner(rivals: list[Cell]) -> Cell:
    if rivals[0].result.connections == 1:
        # More processes cannot help a lone request.
        fewest = min(cell.result.tuning.processes for cell in rivals)
        rivals = [cell for cell in rivals if cell.result.tuning.processes == fewest]
    for cell in rivals:
        cell.run(_WARM_SECONDS)
    merits = dict.fromkeys(rivals, 0.0)
    for _ in range(2):
        if len(merits) == 1:
            break
        began = time.monotonic()
        for cell in merits:
            one = rounds.run(cell, _TRIAL_SECONDS, "trial")
            merits[cell] += cell.result.merit(cell.result.figure_of(one))
        # A slow model's trials run long, while its last batches finish.
        if time.monotonic() - began > 3 * _TRIAL_SECONDS * len(merits):
            break
        top = max(merits.values())
        merits = {c: m for c, m in reversed(merits.items()) if top - m <= _CLOSE * abs(top)}
    return max(merits, key=merits.__getitem__)
