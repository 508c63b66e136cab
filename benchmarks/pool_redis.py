"""Each Redis's CPU time for an item, as pools with a Redis of their own are added."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import click
import uvloop

from batchline.store.connection import connect
from benchmarks import stacks
from benchmarks.markdown import number, table
from benchmarks.proof import known
from benchmarks.proof.callers import Callers, session, share
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.redis_servers import DurableRedis
from tests.support.stack import Stack

_POOLS = ("default", "second", "third", "fourth")
_COUNTS = (1, 2, 4)
# Each pool gets a burst of requests in a slot of its own, so its load is the same at every count.
_BURSTS = {"predict": 768, "requests": 256}
_CALLERS = 64
_SLOT_SECONDS = 0.16
_IDLE_SECONDS = 1
_ITEMS = known.numbered(itertools.repeat(1), 10**9)


def _cpu_seconds(url: str) -> float:
    with connect(url) as client:
        info: Any = client.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"])


async def _bursts(callers: Sequence[Callers], route: str, rounds: int) -> None:
    began = time.monotonic()
    for slot in range(rounds * len(_POOLS)):
        for pool in callers[slot % len(_POOLS) :][:1]:
            send = pool.predict if route == "predict" else pool.request
            await share(itertools.islice(_ITEMS, _BURSTS[route]), _CALLERS, send)
        await asyncio.sleep(began + (slot + 1) * _SLOT_SECONDS - time.monotonic())


def _idle_shares(urls: Sequence[str]) -> list[float]:
    """Return the share of a core that each Redis uses with no items, for heartbeats and upkeep."""
    before = list(map(_cpu_seconds, urls))
    time.sleep(_IDLE_SECONDS)
    return [(_cpu_seconds(url) - at) / _IDLE_SECONDS for url, at in zip(urls, before, strict=True)]


async def _measure(stack: Stack, urls: Sequence[str], route: str, rounds: int) -> list[float]:
    """Return each Redis's microseconds for an item of its own pool, beyond what it uses idle."""
    async with session(stack.key) as http:
        callers = [
            Callers(http, [stack.url], lambda _, pool=pool: pool)  # type: ignore[misc]
            for pool in _POOLS[: len(urls)]
        ]
        await _bursts(callers, route, 1)
        idle = _idle_shares(urls)
        before, began = list(map(_cpu_seconds, urls)), time.monotonic()
        await _bursts(callers, route, rounds)
        took = time.monotonic() - began
        used = [
            _cpu_seconds(url) - start - rate * took
            for url, start, rate in zip(urls, before, idle, strict=True)
        ]
    for each in callers:
        each.check()
    return [seconds * 1e6 / (rounds * _BURSTS[route]) for seconds in used]


def _setting(urls: Sequence[str]) -> dict[str, str]:
    pairs = [f"{pool}={url}" for pool, url in zip(_POOLS[1:], urls[1:], strict=False)]
    return {"BATCHLINE_POOL_REDIS_URLS": ",".join(pairs)}


@benchmark("pool_redis")
@click.option("--bursts", type=click.IntRange(1), default=3, help="For each pool in a round.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="The median one counts.")
def command(bursts: int, rounds: int) -> Report:
    """Measure each Redis's CPU time for an item with one, two and four of them."""
    runs: dict[tuple[str, int], list[list[float]]] = {
        (route, count): [] for route in _BURSTS for count in _COUNTS
    }
    with stacks.scratch() as folder, ExitStack() as cleanup:
        urls = [cleanup.enter_context(closing(DurableRedis(folder / p))).url for p in _POOLS]
        stack = Stack(folder, BATCHLINE_REDIS_URL=urls[0], **_setting(urls))
        cleanup.callback(stack.close)
        stack.migrate()
        for pool in _POOLS:
            stack.start_worker(pool)
        for pool in _POOLS:
            known.register(stack, pause_ms=0, name=pool, pool=pool)
        for _, count in itertools.product(range(rounds), _COUNTS):
            web = stack.start_web(**_setting(urls[:count]))
            for route in _BURSTS:
                runs[route, count].append(uvloop.run(_measure(stack, urls[:count], route, bursts)))
                progress(f"{route}, {count}: {' '.join(map(number, runs[route, count][-1]))}")
            web.terminate()
    rows, busiest = [], {}
    for (route, count), measured in runs.items():
        each = [statistics.median(figures) for figures in zip(*measured, strict=True)]
        busiest[route, count] = max(each)
        rows.append([f"`{route}`", str(count), number(statistics.mean(each)), number(max(each))])
    head = ["route", "Redis servers", "CPU µs an item, mean", "on the busiest"]
    what = "`{}`: the busiest of four ÷ one alone"
    targets = [
        Target(what.format(route), busiest[route, 4] / busiest[route, 1], "at most", 1.25)
        for route in _BURSTS
    ]
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
