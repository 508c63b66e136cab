"""Memory after a long run, against memory once warm."""

import time
from collections.abc import Iterable
from random import Random

import click
import uvloop

from benchmarks import BenchmarkFailed, stacks, usage
from benchmarks.markdown import number, table
from benchmarks.proof import known
from benchmarks.proof.callers import Callers, session, share
from benchmarks.proof.redis_state import RedisState, redis_state
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

_TTL_SECONDS = 5
_CALLERS = 32
_SIZES = (1, 1, 1, 1, 2, 4, 8, 16, 32, 100)


async def _send(stack: Stack, requests: Iterable[range], random: Random) -> None:
    async with session(stack.key) as http:
        callers = Callers(http, [stack.url])

        async def send(items: range) -> None:
            # A quarter of the requests are submitted and never fetched.
            ways = (callers.predict, callers.predict, callers.request, callers.submit)
            await random.choice(ways)(items)

        await share(requests, _CALLERS, send)
    callers.check()


def _at_rest(stack: Stack) -> tuple[dict[int, int], RedisState]:
    """Each process's resident bytes, and Redis's state, once the results have expired."""
    time.sleep(3 * _TTL_SECONDS)
    resident = {each.pid: each.memory_info().rss for each in usage.family([stack.up.pid])}
    return resident, redis_state(stack)


@benchmark("soak")
@click.option("--items", type=click.IntRange(1000), default=1_000_000)
def command(items: int) -> Report:
    """Send many items after a warm-up of a tenth as many, and compare memory before and after."""
    random = Random(1)
    warm_items = items // 10
    requests = list(known.numbered(iter(lambda: random.choice(_SIZES), None), warm_items + items))
    warm_up = [each for each in requests if each.stop <= requests[0].start + warm_items]
    with (
        stacks.scratch() as folder,
        stacks.up(folder, BATCHLINE_RESULT_TTL_SECONDS=_TTL_SECONDS) as stack,
    ):
        known.register(stack, pause_ms=0)
        uvloop.run(_send(stack, warm_up, random))
        warm, warm_redis = _at_rest(stack)
        progress("Warm. Sending the items.")
        uvloop.run(_send(stack, requests[len(warm_up) :], random))
        end, end_redis = _at_rest(stack)
        if end.keys() != warm.keys():
            raise BenchmarkFailed("a process was replaced, which would hide its growth")
        sizes = [(f"{usage.role(pid)}, resident MB", warm[pid], end[pid]) for pid in warm]
    growth = max(100 * (after / before - 1) for _, before, after in sizes)
    sizes.append(("Redis's data, MB", warm_redis.data_bytes, end_redis.data_bytes))
    rows = [(name, number(before / 1e6), number(after / 1e6)) for name, before, after in sizes]
    rows.append(("Redis's keys", str(warm_redis.keys), str(end_redis.keys)))
    data_growth = 100 * (end_redis.data_bytes / warm_redis.data_bytes - 1)
    after = f"after {items:,} more items in {len(requests) - len(warm_up):,} requests"
    return Report(
        [table(("", "warm", after), rows)],
        [
            Target("the largest growth of a process", growth, "at most", 10, "%"),
            Target("growth of Redis's data", data_growth, "at most", 10, "%"),
            Target("keys left in Redis", end_redis.keys - warm_redis.keys, "at most", 0),
        ],
    )


if __name__ == "__main__":
    command()
