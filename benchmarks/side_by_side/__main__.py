"""Runs the parts of the benchmark, each on a server of its own."""

import click

from benchmarks import stacks
from benchmarks.report import Report, benchmark, progress
from benchmarks.side_by_side import concurrency, environment, neighbours

_PARTS = {"neighbours": neighbours, "concurrency": concurrency, "environment": environment}


@benchmark("side_by_side")
@click.option("--only", type=click.Choice(list(_PARTS)), multiple=True, help="Default: all.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.FloatRange(0.5), default=4, help="Of load, a case and round.")
def command(only: tuple[str, ...], rounds: int, seconds: float) -> Report:
    """Measure what models in one worker cost each other, and what an environment costs."""
    reports = []
    with stacks.scratch() as folder:
        for name in only or _PARTS:
            progress(f"measuring: {name}")
            reports.append(_PARTS[name].measure(folder / name, rounds, seconds))
    blocks = [block for report in reports for block in report.blocks]
    return Report(blocks, [target for report in reports for target in report.targets])


if __name__ == "__main__":
    command()
