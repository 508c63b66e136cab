"""A frame of 100,000 rows through `Client.predict`, against each library's own call."""

import statistics
import time
from typing import Any

import click
import numpy as np

import batchline
from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark, progress

_TRAINING_ROWS = 20_000


def measure(
    client: batchline.Client, ref: str, model: Any, frame: Any, rounds: int
) -> tuple[list[float], list[float]]:
    """Return the seconds of each direct call, and of each served one."""
    direct, served = [], []
    client.predict(ref, frame[:1]).raise_for_errors()
    for turn in range(rounds):
        began = time.perf_counter()
        expected = model.predict_proba(frame)
        direct.append((between := time.perf_counter()) - began)
        scores = client.predict(ref, frame).to_pandas()
        served.append(time.perf_counter() - between)
        given = scores[[f"probabilities_{label}" for label in model.classes_]]
        if not (np.allclose(given, expected, atol=1e-6) and scores.index.equals(frame.index)):
            raise BenchmarkFailed(f"{ref} gave other probabilities than its library")
        progress(f"{ref}, round {turn + 1}: {direct[-1]:.2f} s direct, {served[-1]:.2f} s served")
    return direct, served


@benchmark("frames")
@click.option("--rows", type=click.IntRange(_TRAINING_ROWS), default=100_000)
@click.option("--rounds", type=click.IntRange(1), default=5)
def command(rows: int, rounds: int) -> Report:
    """Score New York's flights with a classifier of each library, served and directly."""
    from tests.support.real_tables import flights
    from tests.support.table_models import LIBRARIES, fitted

    try:
        frame, late = flights(rows)
    except ModuleNotFoundError as error:
        raise BenchmarkFailed(f"needs {error.name}; run it with .venv-heavy/bin/python") from error
    lines, targets = [], []
    with (
        stacks.scratch() as folder,
        stacks.up(folder) as stack,
        batchline.Client(stack.url, stack.manage_key) as client,
    ):
        for library in LIBRARIES:
            made = fitted(library, frame, late, _TRAINING_ROWS)
            ref = client.register(library.lower(), made.model, example=made.table[:_TRAINING_ROWS])
            direct, served = measure(client, ref, made.model, made.table, rounds)
            lines.append((library, spread(direct), spread(served)))
            ratio = statistics.median(served) / (2 * statistics.median(direct) + 2)
            targets.append(Target(f"{library}: served ÷ (twice direct + 2 s)", ratio, "at most", 1))
    head = (f"{rows:,} rows", "`predict_proba`, s", "`client.predict(…).to_pandas()`, s")
    return Report([table(head, lines)], targets)


if __name__ == "__main__":
    command()
