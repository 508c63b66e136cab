"""Measures each cell of a table in interleaved rounds, so that a noisy minute hits all alike."""

import signal
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec

from benchmarks import usage, wrk
from benchmarks.markdown import number
from benchmarks.report import progress
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared


class Round(msgspec.Struct, frozen=True):
    """CPU time is for an item. It and the memory cover all of the server's processes."""

    items_per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float
    megabytes: float | None = None
    cpu_us_by_process: str = ""


class Result(msgspec.Struct, frozen=True):
    """What one row of the table did on a workload, with one tuning."""

    row: str
    workload: str
    connections: int
    tuning: Tuning
    # Whether a binary workload had to be sent as JSON.
    as_json: bool = False
    rounds: list[Round] = []

    def figure_of(self, one: Round) -> float:
        """The median latency in ms on one connection, else items a second."""
        return one.p50_ms if self.connections == 1 else one.items_per_second

    def merit(self, figure: float) -> float:
        """Higher for a better figure."""
        return -figure if self.connections == 1 else figure

    @property
    def figures(self) -> list[float]:
        return [self.figure_of(one) for one in self.rounds]

    @property
    def figure(self) -> float:
        return statistics.median(self.figures)

    def __str__(self) -> str:
        settings = f" ({self.tuning})" if str(self.tuning) else ""
        return f"{self.row}{settings} {self.workload} x{self.connections}"


@dataclass(frozen=True, eq=False)
class Cell:
    """`run` applies load for some seconds."""

    result: Result
    run: Callable[[float], Round]


def served(
    server: Server,
    route: Route,
    each: Prepared,
    connections: int,
    tuning: Tuning,
    paths: Sequence[str] = (),
) -> Cell:
    as_json = each.workload.binary and not route.wire.binary
    drive = partial(wrk.drive, route, each, connections, paths=paths)
    result = Result(route.row, each.name, connections, tuning, as_json)
    return Cell(result, partial(_run, server, drive, each.items))


def measure(cells: Sequence[Cell], rounds: int, seconds: float) -> None:
    """Add rounds to the results. Each round goes in the opposite order to the one before."""
    for turn in range(rounds):
        for cell in cells[:: -1 if turn % 2 else 1]:
            cell.result.rounds.append(run(cell, seconds, f"round {turn + 1}"))


def run(cell: Cell, seconds: float, occasion: str) -> Round:
    one = cell.run(seconds)
    progress(
        f"{occasion}: {cell.result}: {number(one.items_per_second)} items/s, "
        f"p50 {number(one.p50_ms)} ms, p99 {number(one.p99_ms)} ms; "
        f"CPU µs an item: {number(one.cpu_us)} {one.cpu_us_by_process}"
    )
    return one


@contextmanager
def awake(server: Server) -> Iterator[None]:
    """A server that polls runs during the block, and is paused after it."""
    pids = server.pids if server.polls else []
    usage.signal_all(pids, signal.SIGCONT)
    try:
        yield
    finally:
        usage.signal_all(pids, signal.SIGSTOP)


def _run(server: Server, drive: Callable[[float], wrk.Load], items: int, seconds: float) -> Round:
    with awake(server):
        before = usage.cpu_seconds(server.pids)
        load = drive(seconds)
        after = usage.cpu_seconds(server.pids)
    done = load.requests * items
    costs = {pid: (total - before.get(pid, 0)) / done * 1e6 for pid, total in after.items()}
    cost = sum(costs.values())
    parts = [
        f"{usage.role(pid)}[{pid}] {number(us)}" for pid, us in costs.items() if us > cost / 50
    ]
    megabytes = usage.pss_bytes(server.pids) / 1e6
    by_process = f"({', '.join(parts)})"
    return Round(done / load.seconds, load.p50_ms, load.p99_ms, cost, megabytes, by_process)
