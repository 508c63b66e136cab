"""CPU time for an item in this checkout and at another commit, in interleaved rounds."""

import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import BenchmarkFailed, rounds, stacks, workloads, wrk
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark
from benchmarks.rounds import Cell
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from tests.support.stack import Stack

_WORKLOADS = ("tiny", "wide")
_CONNECTIONS = 64


def export(commit: str, folder: Path) -> Path:
    """Write a commit's files into a new folder."""
    folder.mkdir()
    files = subprocess.check_output(["git", "archive", commit], cwd=stacks.ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
    return folder


def cells(stack: Stack, source: Path, each: Prepared) -> dict[str, Cell]:
    """Register the workload, and return a warm cell for each route."""
    if not stack.python("import workers; print(workers.__file__)").startswith(str(source)):
        raise BenchmarkFailed(f"the server does not run the code in {source}")
    stack.register(each.name, each.model, batchline.config(each))
    server, made = Server(batchline.routes(stack, each), [stack.up.pid]), {}
    for route in server.routes:
        wrk.check(route, each)
        named = replace(route, row=f"{source.name} {route.row}")
        made[route.row] = cell = rounds.served(server, named, each, _CONNECTIONS, Tuning())
        cell.run(1)
    return made


def measure(
    sources: Sequence[Path], folder: Path, count: int, seconds: float
) -> Iterator[tuple[str, list[list[float]]]]:
    """Start a server from each source. Yield each case, and each server's CPU µs in each round."""
    with ExitStack() as running:
        servers = [
            running.enter_context(stacks.up(folder / str(at), PYTHONPATH=source))
            for at, source in enumerate(sources)
        ]
        for name in _WORKLOADS:
            (folder / name).mkdir()
            each = workloads.prepare(name, folder / name)
            earlier, now = (cells(*pair, each) for pair in zip(servers, sources, strict=True))
            for row, title in batchline.ROWS.items():
                pair = earlier[row], now[row]
                rounds.measure(pair, count, seconds)
                costs = [[one.cpu_us for one in cell.result.rounds] for cell in pair]
                yield f"`{name}`, {title.removeprefix('batchline, ')}", costs


@benchmark("regression")
@click.argument("commit")
@click.option("--starts", type=click.IntRange(1), default=3, help="Of both servers.")
@click.option("--rounds", "count", type=click.IntRange(1), default=3, help="After each start.")
@click.option("--seconds", type=click.FloatRange(0.1), default=2, help="Of load, a cell and round.")
def command(commit: str, starts: int, count: int, seconds: float) -> Report:
    """Compare the CPU time of an item with that at COMMIT."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    with stacks.scratch() as folder:
        sources = export(commit, folder / "earlier"), stacks.ROOT
        # A worker process can run `wide` a tenth faster or slower than the next, for all its life.
        for start in range(starts):
            (folder / str(start)).mkdir()
            for what, (old, new) in measure(sources, folder / str(start), count, seconds):
                pairs.setdefault(what, []).extend(zip(old, new, strict=True))
    rows, targets = [], []
    for what, costs in pairs.items():
        rows.append((what, *map(spread, zip(*costs, strict=True))))
        ratio = statistics.median(new / old for old, new in costs)
        targets.append(Target(f"{what}: now ÷ then", ratio, "at most", 1.1))
    return Report([table(("CPU µs an item", f"at `{commit}`", "now"), rows)], targets)


if __name__ == "__main__":
    command()
