"""How long callers wait when a whole worker is killed in the middle of a batch."""

import asyncio
import itertools
import time
from contextlib import closing

import click
import uvloop

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import spread
from benchmarks.proof import known
from benchmarks.proof.callers import Callers, session, share
from benchmarks.report import Report, Target, benchmark
from tests.support.processes import Process
from tests.support.stack import Stack

_PAUSE_MS = 100
# With one item a batch, these keep both workers busy without a long queue.
_CALLERS = 4


async def _kill(stack: Stack, victim: Process) -> float:
    """Seconds from the kill until every call that was open at that moment has its answer."""
    async with session(stack.key) as http:
        callers = Callers(http, [stack.url])
        open_calls: set[range] = set()
        over = False

        async def send(items: range) -> None:
            open_calls.add(items)
            await callers.predict(items)
            open_calls.remove(items)

        work = itertools.takewhile(lambda _: not over, known.numbered(itertools.repeat(1), 10**6))
        sending = asyncio.create_task(share(work, _CALLERS, send))
        async with asyncio.timeout(90):
            while not callers.runners.keys() & {child.pid for child in victim.children()}:
                await asyncio.sleep(0.01)
            await asyncio.sleep(_PAUSE_MS / 2000)
            killed, caught = time.monotonic(), set(open_calls)
            victim.kill()
            while caught & open_calls:
                await asyncio.sleep(0.01)
        seconds, over = time.monotonic() - killed, True
        await sending
    callers.check()
    if seconds < _CALLERS * _PAUSE_MS / 1000:
        raise BenchmarkFailed("the worker held no item when it was killed")
    return seconds


@benchmark("takeover")
@click.option("--rounds", type=click.IntRange(1), default=3)
def command(rounds: int) -> Report:
    """Kill one of two workers, parent and child together, and time its callers' answers."""
    with stacks.scratch() as folder, closing(Stack(folder)) as stack:
        stack.start_redis()
        stack.migrate()
        stack.start_worker()
        stack.start_web()
        known.register(stack, _PAUSE_MS, max_items=1)
        seconds = [uvloop.run(_kill(stack, stack.start_worker())) for _ in range(rounds)]
    return Report(
        [f"From the kill to the last answer: {spread(seconds)} s, over {rounds} kills."],
        [Target("the longest wait", max(seconds), "under", 10, " s")],
    )


if __name__ == "__main__":
    command()
