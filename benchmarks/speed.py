"""batchline beside other servers, on the same ONNX files in the same run."""

import signal
import time
from pathlib import Path

import click
import msgspec

from benchmarks import contest, servers, speed_chart, stacks, standings, startup, workloads
from benchmarks.report import Report, benchmark, progress, several
from benchmarks.rounds import Result

_CHART = "speed.svg"


@benchmark("speed")
@several(list(standings.TITLES), "--only", "--servers", "rows")
@several(workloads.names(), "--workloads", "names")
@click.option("--connections", type=click.IntRange(1), help="In place of each workload's own.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.FloatRange(0.1), default=2, help="Of load, a cell and round.")
@click.option("--startup/--no-startup", "with_startup", default=True, help="Also time `up`.")
@click.option(
    "--keep",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSON file of every round's figures, so that a run can be made a workload at a time. "
    "The report also covers the other workloads that it holds.",
)
def command(
    rows: list[str],
    names: list[str],
    connections: int | None,
    rounds: int,
    seconds: float,
    with_startup: bool,
    keep: Path | None,
) -> Report:
    """Measure items a second, latency, CPU time and memory, checking the answers."""
    # Some peers leave processes or shared memory behind unless they are stopped from here.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: dict[str, list[Result]] = {}
    if keep and keep.exists():
        results = msgspec.json.decode(keep.read_bytes(), type=dict[str, list[Result]])
    with stacks.scratch() as folder:
        # First, while no other process shares its pages and so lowers its PSS.
        started = startup.measure(folder, rounds) if with_startup else Report([])
        for name in names:
            began = time.monotonic()
            (folder / name).mkdir()
            each = workloads.prepare(name, folder / name)
            counts = [connections] if connections else each.workload.connections
            results[name] = contest.hold(
                servers.files(), rows, each, counts, folder / name, rounds, seconds
            )
            progress(f"{name} took {time.monotonic() - began:.0f} s")
            if keep:
                keep.write_bytes(msgspec.json.encode(results))
    columns = standings.ranked([one for name in workloads.names() for one in results.get(name, [])])
    blocks = [
        standings.summary(columns),
        "In full, each as the median of the rounds, with the lowest and the highest:",
        *standings.details(columns, standings.TITLES),
        *started.blocks,
    ]
    targets = [*standings.targets(columns), *started.targets]
    return Report(blocks, targets, {_CHART: speed_chart.draw(columns)})


if __name__ == "__main__":
    command()
