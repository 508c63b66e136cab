"""Useful throughput when items arrive faster than the model can answer them."""

import asyncio
import itertools
import statistics
import time
from collections import Counter
from random import Random

import aiohttp
import click
import orjson
import uvloop

from benchmarks import BenchmarkFailed, scaling, stacks
from benchmarks.markdown import number, table
from benchmarks.proof import known
from benchmarks.proof.callers import body, session
from benchmarks.proof.ledger import is_right
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

_MULTIPLES = (0.5, 1, 2, 5)
_OUTCOMES = ("useful", "late", "503", "504")

Call = tuple[str, float]


async def _call(
    http: aiohttp.ClientSession, url: str, items: range, due: float, deadline_ms: int
) -> Call:
    """The outcome, and the milliseconds since the call was due, so a slow sender hides nothing."""
    async with http.post(url, data=body(items, timeout_ms=deadline_ms)) as response:
        content = await response.read()
    elapsed_ms = (time.monotonic() - due) * 1000
    if response.status in (503, 504):
        return str(response.status), elapsed_ms
    if response.status != 200 or not is_right(items[0], orjson.loads(content)["results"][0]):
        raise BenchmarkFailed(f"item {items[0]} got {response.status} {content[:300]!r}")
    return "useful" if elapsed_ms <= deadline_ms else "late", elapsed_ms


async def _offer(stack: Stack, rate: float, seconds: int, deadline_ms: int) -> list[Call]:
    """Open loop: seeded Poisson arrivals, whatever the replies. Only the steady part counts."""
    url = f"{stack.url}/api/v1/models/{known.NAME}/predict"
    random, due = Random(1), time.monotonic()
    # The first items find an empty queue, which would flatter any server.
    start = due + 3 * deadline_ms / 1000
    calls = []
    async with session(stack.key) as http, asyncio.TaskGroup() as group:
        for items in known.numbered(itertools.repeat(1), 10**7):
            due += random.expovariate(rate)
            # So do the last ones, if nothing arrives after them.
            if due > start + seconds + deadline_ms / 1000:
                break
            # Yielding when behind would tie the arrivals to the pace of the replies.
            if (ahead := due - time.monotonic()) > 0:
                await asyncio.sleep(ahead)
            elif -ahead > deadline_ms / 1000:
                raise BenchmarkFailed(f"this machine is too busy to send {rate:.0f} items/s")
            calls.append((due, group.create_task(_call(http, url, items, due, deadline_ms))))
    return [task.result() for due, task in calls if start <= due < start + seconds]


@benchmark("overload")
@click.option("--seconds", type=click.IntRange(1), default=10, help="Measured at each rate.")
@click.option("--deadline-ms", type=click.IntRange(100), default=1000)
def command(seconds: int, deadline_ms: int) -> Report:
    """Offer up to 5 times the capacity, and count right answers within their deadline."""
    rows, useful = [], []
    with stacks.scratch() as folder, stacks.up(folder) as stack:
        known.register(stack, scaling.PAUSE_MS, max_items=scaling.MAX_ITEMS)
        capacity = uvloop.run(scaling.throughput(stack, 5))
        for multiple in _MULTIPLES:
            calls = uvloop.run(_offer(stack, multiple * capacity, seconds, deadline_ms))
            counts = Counter(outcome for outcome, _ in calls)
            progress(f"{multiple} times capacity: {dict(counts)}")
            useful.append(counts["useful"] / seconds)
            row = [f"{multiple}", f"{len(calls) / seconds:.0f}"]
            row += [f"{counts[outcome] / seconds:.0f}" for outcome in _OUTCOMES]
            for wanted in ("useful", "503"):
                times = [ms for outcome, ms in calls if outcome == wanted]
                row.append(number(statistics.median(times)) if times else "")
            rows.append(row)
    head = ["times capacity", "offered/s", *(f"{outcome}/s" for outcome in _OUTCOMES)]
    share = 100 * useful[-1] / max(capacity, *useful)
    return Report(
        [
            f"Capacity, in a closed loop: {capacity:.0f} items/s. Deadline: {deadline_ms:,} ms.",
            table([*head, "useful, median ms", "503, median ms"], rows),
        ],
        [Target("useful throughput at 5 times capacity, of its peak", share, "above", 80, "%")],
    )


if __name__ == "__main__":
    command()
