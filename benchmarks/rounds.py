"""Measures each cell of a table in interleaved rounds, so that a noisy minute hits all alike."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks import BenchmarkFailed, usage, wrk
from benchmarks.report import number, progress
from benchmarks.servers import Route, Server
from benchmarks.workloads import Prepared


@dataclass(frozen=True)
class Cell:
    """One route under one number of connections, with a `Load` for each round so far."""

    server: Server
    route: Route
    workload: Prepared
    connections: int
    loads: list[wrk.Load] = field(default_factory=list)

    @property
    def figures(self) -> list[float]:
        """By round: the median latency in ms on one connection, else requests a second."""
        return [load.p50_ms if self.connections == 1 else load.per_second for load in self.loads]

    @property
    def figure(self) -> float:
        return statistics.median(self.figures)

    def __str__(self) -> str:
        settings = f" ({self.route.settings})" if self.route.settings else ""
        return f"{self.route.row}{settings} {self.workload.name} x{self.connections}"


def measure(cells: Sequence[Cell], rounds: int, seconds: int) -> None:
    """Warm each route for a second, then fill in the cells' loads."""
    for cell in {cell.route.url: cell for cell in cells}.values():
        _run(cell, 1)
    for turn in range(rounds):
        for cell in cells[:: -1 if turn % 2 else 1]:
            before = usage.cpu_seconds(cell.server.pids)
            load = _run(cell, seconds)
            if not load.requests:
                raise BenchmarkFailed(f"{cell} answered nothing in {seconds} s; raise --seconds")
            cell.loads.append(load)
            costs = [
                f"{usage.role(pid)}[{pid}] {spent / load.requests * 1e6:.0f}"
                for pid, total in usage.cpu_seconds(cell.server.pids).items()
                if (spent := total - before.get(pid, 0)) > 0.02 * seconds
            ]
            progress(
                f"round {turn + 1}: {cell}: {number(load.per_second)}/s, p50 {number(load.p50_ms)}"
                f" ms, p99 {number(load.p99_ms)} ms; CPU µs a request: {', '.join(costs)}"
            )


def best(cells: Sequence[Cell]) -> dict[tuple[str, str, int], Cell]:
    """The best of each row's settings, by row, workload and connections."""
    ranked = sorted(cells, key=lambda cell: -cell.figure if cell.connections == 1 else cell.figure)
    return {(cell.route.row, cell.workload.name, cell.connections): cell for cell in ranked}


def _run(cell: Cell, seconds: int) -> wrk.Load:
    wrk.check(cell.route, cell.workload.inputs, cell.workload.expected)
    load = wrk.drive(cell.route, cell.workload.inputs, cell.connections, seconds)
    _settle(cell.server)
    return load


def _settle(server: Server) -> None:
    """Wait out the requests that wrk left behind, which would slow the next cell."""
    for _ in range(300):
        before = sum(usage.cpu_seconds(server.pids).values())
        time.sleep(0.1)
        if sum(usage.cpu_seconds(server.pids).values()) - before < 0.035:
            return
    raise BenchmarkFailed("a server stayed busy for 30 s after its load ended")
