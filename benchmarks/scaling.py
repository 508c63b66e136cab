"""Throughput with one worker and with several, for a model that sleeps in place of computing."""

import itertools
import statistics
import time
from contextlib import ExitStack

import click
import uvloop

from benchmarks import stacks
from benchmarks.markdown import spread, table
from benchmarks.proof import known
from benchmarks.proof.callers import Callers, session, share
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

PAUSE_MS, MAX_ITEMS = 40, 8
_WORKERS = (1, 4)
_CALLERS = 96
_WARM_SECONDS = 1


async def throughput(stack: Stack, seconds: float, ref: str = known.NAME) -> float:
    """Right answers a second for callers of one item each, once the queue has filled."""
    start = time.monotonic() + _WARM_SECONDS
    finished: list[float] = []
    async with session(stack.key) as http:
        callers = Callers(http, [stack.url], lambda _: ref)

        async def send(items: range) -> None:
            await callers.predict(items)
            finished.append(time.monotonic())

        work = known.numbered(itertools.repeat(1), 10**7)
        await share(
            itertools.takewhile(lambda _: time.monotonic() < start + seconds, work), _CALLERS, send
        )
    callers.check()
    return sum(start <= moment < start + seconds for moment in finished) / seconds


@benchmark("scaling")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--seconds", type=click.IntRange(1), default=5)
def command(rounds: int, seconds: int) -> Report:
    """Compare 4 workers with one."""
    rates: dict[int, list[float]] = {count: [] for count in _WORKERS}
    with stacks.scratch() as folder, ExitStack() as running:
        servers = {
            count: running.enter_context(stacks.up(folder / str(count), "--workers", count))
            for count in _WORKERS
        }
        for stack in servers.values():
            known.register(stack, PAUSE_MS, max_items=MAX_ITEMS)
            # Each worker loads the model when it first takes an item.
            uvloop.run(throughput(stack, 2))
        for turn, (count, stack) in itertools.product(range(rounds), servers.items()):
            rates[count].append(uvloop.run(throughput(stack, seconds)))
            progress(f"round {turn + 1}: {count} workers: {rates[count][-1]:.0f} items/s")
    rows = [
        (str(count), spread(each), f"{count * MAX_ITEMS * 1000 / PAUSE_MS:.0f}")
        for count, each in rates.items()
    ]
    one, many = (statistics.median(rates[count]) for count in _WORKERS)
    return Report(
        [table(("workers", "items/s", "the model's limit"), rows)],
        [Target("4 workers ÷ 1 worker", many / one, "at least", 3.6)],
    )


if __name__ == "__main__":
    command()
