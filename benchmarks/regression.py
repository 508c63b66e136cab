"""An item's CPU time and an idle worker's memory, in this checkout and at another commit."""

import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import BenchmarkFailed, rounds, stacks, usage, workloads, wrk
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark
from benchmarks.rounds import Cell
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from tests.support.stack import Stack

# Each workload's routes. With `minilm` the model takes nearly all the time, whatever the route.
_WORKLOADS = {"tiny": ("v2", "drf"), "wide": ("v2", "drf"), "minilm": ("v2",)}
_CPU, _MEMORY = "CPU µs an item", "an idle worker's memory, MB"
_SETTLE_SECONDS = 1


def export(commit: str, folder: Path) -> Path:
    """Write a commit's files into a new folder."""
    folder.mkdir()
    files = subprocess.check_output(["git", "archive", commit], cwd=stacks.ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    return folder


def cell(stack: Stack, source: Path, each: Prepared, row: str) -> Cell:
    """Return a warm cell for one route to a registered workload."""
    server = Server(batchline.routes(stack, each), [stack.up.pid])
    [route] = (route for route in server.routes if route.row == row)
    wrk.check(route, each)
    named = replace(route, row=f"{source.name} {row}")
    made = rounds.served(server, named, each, max(each.workload.connections), Tuning())
    made.run(0.5)
    return made


def worker_megabytes(stack: Stack) -> float:
    """Return the memory of the server's one worker, with all the processes below it."""
    [worker] = (each.pid for each in stack.up.children() if usage.role(each.pid) == "worker")
    return usage.pss_bytes([worker]) / 1e6


def measure(
    sources: Sequence[Path], prepared: Sequence[Prepared], folder: Path, count: int, seconds: float
) -> Iterator[tuple[str, str, list[list[float]]]]:
    """Start a server from each source. Yield a unit, a case, and each server's figures for it."""
    with ExitStack() as running:
        servers = {
            source: running.enter_context(stacks.up(folder / str(at), PYTHONPATH=source))
            for at, source in enumerate(sources)
        }

        def idle_memory() -> list[list[float]]:
            time.sleep(_SETTLE_SECONDS)
            return [[worker_megabytes(stack)] for stack in servers.values()]

        for source, stack in servers.items():
            if not stack.python("import workers; print(workers.__file__)").startswith(str(source)):
                raise BenchmarkFailed(f"the server does not run the code in {source}")
        yield _MEMORY, "memory with no model", idle_memory()
        for stack in servers.values():
            for each in prepared:
                stack.register(each.name, each.model, batchline.config(each))
        yield _MEMORY, "memory with the three models", idle_memory()
        for each in prepared:
            for row in _WORKLOADS[each.name]:
                pair = [cell(stack, source, each, row) for source, stack in servers.items()]
                rounds.measure(pair, count, seconds)
                costs = [[one.cpu_us for one in made.result.rounds] for made in pair]
                route = batchline.ROWS[row].removeprefix("batchline, ")
                yield _CPU, f"`{each.name}`, {route}", costs


@benchmark("regression")
@click.argument("commit")
@click.option("--starts", type=click.IntRange(1), default=3, help="Of both servers.")
@click.option("--rounds", "count", type=click.IntRange(1), default=3, help="After each start.")
@click.option("--seconds", type=click.FloatRange(0.1), default=1, help="Of load, a cell and round.")
def command(commit: str, starts: int, count: int, seconds: float) -> Report:
    """Compare the CPU time of an item, and an idle worker's memory, with those at COMMIT."""
    pairs: dict[str, dict[str, list[tuple[float, float]]]] = {_CPU: {}, _MEMORY: {}}
    with stacks.scratch() as folder:
        sources = export(commit, folder / "earlier"), stacks.ROOT
        prepared = [workloads.prepare(name, folder) for name in _WORKLOADS]
        # A worker process can run `wide` a tenth faster or slower than the next, for all its life.
        for start in range(starts):
            for unit, what, (old, new) in measure(
                sources, prepared, folder / str(start), count, seconds
            ):
                pairs[unit].setdefault(what, []).extend(zip(old, new, strict=True))
    tables, targets = [], []
    for unit, cases in pairs.items():
        rows = []
        for what, figures in cases.items():
            rows.append((what, *map(spread, zip(*figures, strict=True))))
            ratio = statistics.median(new / old for old, new in figures)
            targets.append(Target(f"{what}: now ÷ then", ratio, "at most", 1.1))
        tables.append(table((unit, f"at `{commit}`", "now"), rows))
    return Report(tables, targets)


if __name__ == "__main__":
    command()
