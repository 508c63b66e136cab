"""Each Redis's CPU time for an item, as pools with a Redis of their own are added."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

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
_CALLERS = 64
# Counts reach Redis some time after their items.
_SETTLE_SECONDS = 1
_IDLE_SECONDS = 3
_ITEMS = known.numbered(itertools.repeat(1), 10**9)


class _Load(NamedTuple):
    """The pools take turns. In its slot, each gets a burst of this many requests."""

    name: str
    route: str
    requests: int
    slot_seconds: float
    bursts: int


_LOADS = (
    _Load("heavy", "predict", 768, 0.16, 2),
    _Load("heavy", "requests", 256, 0.16, 2),
    _Load("light", "predict", 48, 0.08, 7),
    _Load("light", "requests", 48, 0.08, 7),
)
# For each round, each Redis's microseconds for an item.
_Rounds = list[list[float]]


def _cpu_seconds(url: str) -> float:
    with connect(url) as client:
        info: Any = client.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"])


async def _bursts(callers: Sequence[Callers], load: _Load) -> None:
    began = time.monotonic()
    for slot in range(load.bursts * len(_POOLS)):
        for pool in callers[slot % len(_POOLS) :][:1]:
            send = pool.predict if load.route == "predict" else pool.request
            await share(itertools.islice(_ITEMS, load.requests), _CALLERS, send)
        await asyncio.sleep(began + (slot + 1) * load.slot_seconds - time.monotonic())


def _idle_shares(urls: Sequence[str]) -> list[float]:
    """Return the share of a core that each Redis uses with no items, for heartbeats and upkeep."""
    time.sleep(_SETTLE_SECONDS)
    before = list(map(_cpu_seconds, urls))
    time.sleep(_IDLE_SECONDS)
    return [(_cpu_seconds(url) - at) / _IDLE_SECONDS for url, at in zip(urls, before, strict=True)]


async def _measure(stack: Stack, urls: Sequence[str], rounds: int) -> dict[_Load, _Rounds]:
    """Return each Redis's microseconds for an item of its own pool, beyond what it uses idle."""
    measured: dict[_Load, _Rounds] = {load: [] for load in _LOADS}
    async with session(stack.key) as http:
        callers = [
            Callers(http, [stack.url], lambda _, pool=pool: pool)  # type: ignore[misc]
            for pool in _POOLS[: len(urls)]
        ]
        for load in _LOADS:
            await _bursts(callers, load._replace(bursts=1))
        idle = await asyncio.to_thread(_idle_shares, urls)
        for _, load in itertools.product(range(rounds), _LOADS):
            before, began = list(map(_cpu_seconds, urls)), time.monotonic()
            await _bursts(callers, load)
            took = time.monotonic() - began
            each = [
                (_cpu_seconds(url) - start - rate * took) * 1e6 / (load.bursts * load.requests)
                for url, start, rate in zip(urls, before, idle, strict=True)
            ]
            measured[load].append(each)
            progress(f"{load.name} {load.route}, {took:.1f} s: {' '.join(map(number, each))}")
    for pool in callers:
        pool.check()
    return measured


def _setting(urls: Sequence[str]) -> dict[str, str]:
    pairs = [f"{pool}={url}" for pool, url in zip(_POOLS[1:], urls[1:], strict=False)]
    return {"BATCHLINE_POOL_REDIS_URLS": ",".join(pairs)}


@benchmark("pool_redis")
@click.option("--rounds", type=click.IntRange(1), default=3, help="The median one counts.")
def command(rounds: int) -> Report:
    """Measure each Redis's CPU time for an item with one, two and four of them."""
    runs = {}
    with stacks.scratch() as folder, ExitStack() as cleanup:
        urls = [cleanup.enter_context(closing(DurableRedis(folder / p))).url for p in _POOLS]
        stack = Stack(folder, BATCHLINE_REDIS_URL=urls[0], **_setting(urls))
        cleanup.callback(stack.close)
        stack.migrate()
        for pool in _POOLS:
            stack.start_worker(pool)
        for pool in _POOLS:
            known.register(stack, pause_ms=0, name=pool, pool=pool)
        for count in _COUNTS:
            web = stack.start_web(**_setting(urls[:count]))
            runs[count] = uvloop.run(_measure(stack, urls[:count], rounds))
            web.terminate()
    rows, targets = [], []
    for load in _LOADS:
        busiest = {}
        for count in _COUNTS:
            main, *others = map(statistics.median, zip(*runs[count][load], strict=True))
            busiest[count] = max([main, *others])
            other = number(max(others)) if others else ""
            rows.append([load.name, f"`{load.route}`", str(count), number(main), other])
        what = f"{load.name}, `{load.route}`: the busiest of four ÷ one alone"
        targets.append(Target(what, busiest[4] / busiest[1], "at most", 1.25))
    head = ["load", "route", "Redis servers", "CPU µs an item, main", "on the busiest other"]
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
