"""The throughput of a model that waits, with `batching.concurrency` of 4 and of 1."""

import statistics
from pathlib import Path

import uvloop

from benchmarks import stacks
from benchmarks.markdown import spread, table
from benchmarks.proof import known
from benchmarks.report import Report, Target, progress
from benchmarks.scaling import MAX_ITEMS, throughput

_PAUSE_MS = 50


def measure(folder: Path, rounds: int, seconds: float) -> Report:
    rates: dict[int, list[float]] = {1: [], 4: []}
    with stacks.up(folder, "--workers", 1) as stack:
        refs = {
            count: known.register(stack, _PAUSE_MS, max_items=MAX_ITEMS, concurrency=count)
            for count in rates
        }
        # The worker may load further instances only once items wait for them.
        uvloop.run(throughput(stack, seconds, refs[4]))
        for turn in range(rounds):
            for count, ref in refs.items():
                rates[count].append(uvloop.run(throughput(stack, seconds, ref)))
                progress(f"round {turn + 1}: concurrency {count}: {rates[count][-1]:.0f} items/s")
    rows = [
        (str(count), spread(each), f"{count * MAX_ITEMS * 1000 / _PAUSE_MS:.0f}")
        for count, each in rates.items()
    ]
    ratio = statistics.median(rates[4]) / statistics.median(rates[1])
    return Report(
        [table(("`concurrency`", "items/s", "the model's limit"), rows)],
        [Target("`concurrency` 4 ÷ 1", ratio, "at least", 3.5)],
    )
