"""Redis's CPU time and memory for an item, and the ceiling that follows."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import BenchmarkFailed, stacks, usage
from benchmarks.markdown import number, spread, table
from benchmarks.proof import known
from benchmarks.proof.callers import Callers, session, share
from benchmarks.proof.redis_state import key_bytes, redis_state
from benchmarks.regression import export
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.processes import wait_until
from tests.support.stack import Stack

# A route, the items of a request, and the callers.
_CASES = (
    ("predict", 1, 1),
    ("predict", 1, 64),
    ("predict", 64, 16),
    ("requests", 1, 64),
    ("requests", 64, 16),
)
_HELD_REQUESTS = 500
_ROUNDS, _ROUND_SECONDS = 3, 2

Send = Callable[[range], Awaitable[object]]


@contextmanager
def _model_stopped(stack: Stack) -> Iterator[None]:
    family = usage.family([stack.up.pid])
    (child,) = (each for each in family if usage.role(each.pid) == "worker child")
    child.suspend()
    try:
        yield
    finally:
        child.resume()


def _queued_items(stack: Stack) -> int:
    families = text_string_to_metric_families(
        stack.http.get("/metrics", headers=stack.manage_headers).text
    )
    (depth,) = (family for family in families if family.name == "batchline_pool_items")
    return int(sum(sample.value for sample in depth.samples))


async def _cpu_seconds(
    stack: Stack, send: Send, work: Iterable[range], callers: int, seconds: int
) -> float:
    before, end = redis_state(stack).cpu_seconds, time.monotonic() + seconds
    await share(itertools.takewhile(lambda _: time.monotonic() < end, work), callers, send)
    return redis_state(stack).cpu_seconds - before


async def _memory_bytes(stack: Stack, send: Send, work: Sequence[range]) -> list[float]:
    """What an item adds while the requests are all queued, and once they are all answered."""
    empty, items = key_bytes(stack), sum(map(len, work))
    with _model_stopped(stack):
        sending = asyncio.gather(*map(send, work))
        await asyncio.to_thread(wait_until, lambda: _queued_items(stack) == items, "a full queue")
        queued = key_bytes(stack)
    await sending
    return [(total - empty) / items for total in (queued, key_bytes(stack))]


async def _measure(stack: Stack, seconds: int) -> list[list[str]]:
    rows = []
    async with session(stack.key) as http:
        callers = Callers(http, [stack.url])
        for case, (route, size, count) in enumerate(_CASES):
            work = known.numbered(itertools.repeat(size), 10**8, skip=case * 10**8)
            send: Send = callers.predict if route == "predict" else callers.request
            await share(itertools.islice(work, 200), count, send)
            memory = await _memory_bytes(stack, send, list(itertools.islice(work, _HELD_REQUESTS)))
            sent = callers.ledger.sent
            cpu = await _cpu_seconds(stack, send, work, count, seconds)
            cpu /= callers.ledger.sent - sent
            callers.check()
            row = [f"`{route}`", str(size), str(count), number(cpu * 1e6)]
            row.append(number(float(f"{1 / cpu:.2g}")))
            rows.append(row + [number(round(each)) for each in memory])
            progress(" ".join(rows[-1]))
    return rows


async def _stored_microseconds(stack: Stack, round: int) -> float:
    """Return Redis's CPU time for a stored request of one item, with 64 callers."""
    async with session(stack.key) as http:
        callers = Callers(http, [stack.url])
        work = known.numbered(itertools.repeat(1), 10**7, skip=len(_CASES) * 10**8 + round * 10**7)
        await share(itertools.islice(work, 200), 64, callers.request)
        sent = callers.ledger.sent
        cpu = await _cpu_seconds(stack, callers.request, work, 64, _ROUND_SECONDS)
        callers.check()
        return cpu * 1e6 / (callers.ledger.sent - sent)


def _compare(commit: str, folder: Path) -> tuple[str, Target]:
    """Measure stored requests at `commit` and in this checkout, by turns."""
    folder.mkdir()
    with ExitStack() as running:
        servers = []
        for at, source in enumerate((export(commit, folder / "earlier"), stacks.ROOT)):
            stack = running.enter_context(stacks.up(folder / str(at), PYTHONPATH=source))
            if not stack.python("import workers; print(workers.__file__)").startswith(str(source)):
                raise BenchmarkFailed(f"the server does not run the code in {source}")
            known.register(stack, pause_ms=0, max_queued_items=10**6)
            servers.append(stack)
        pairs = [
            [uvloop.run(_stored_microseconds(stack, round)) for stack in servers]
            for round in range(_ROUNDS)
        ]
    row = "`requests`, 1 item, 64 callers", *map(spread, zip(*pairs, strict=True))
    ratio = statistics.median(new / old for old, new in pairs)
    target = Target(f"a stored request: now ÷ at `{commit}`", ratio, "at most", 1 / 3)
    return table(("CPU µs an item", f"at `{commit}`", "now"), [row]), target


@benchmark("redis_cost")
@click.option("--seconds", type=click.IntRange(1), default=5, help="Of load for each row.")
@click.option("--against", metavar="COMMIT", help="One whose stored requests share no Redis calls.")
def command(seconds: int, against: str | None) -> Report:
    """Measure what Redis spends on an item, for waiting callers and for stored requests."""
    head = ["route", "items a request", "callers", "CPU µs an item", "ceiling, items/s"]
    with stacks.scratch() as folder:
        with stacks.up(folder) as stack:
            known.register(stack, pause_ms=0, max_queued_items=10**6)
            rows = uvloop.run(_measure(stack, seconds))
        costs = table([*head, "bytes an item, queued", "bytes an item, answered"], rows)
        if not against:
            return Report([costs])
        compared, target = _compare(against, folder / "compared")
    return Report([costs, compared], [target])


if __name__ == "__main__":
    command()
