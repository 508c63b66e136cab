"""Many large calls at once: how many succeed, what another model notices, and the web's memory."""

import asyncio
import io
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import aiohttp
import click
import numpy as np
import orjson
import uvloop

from benchmarks import BenchmarkFailed, stacks
from benchmarks.proof.callers import session
from benchmarks.report import Report, Target, benchmark, number, progress, table
from tests.support import models
from tests.support.stack import Stack

_NPZ = {"Content-Type": "tensor/npz", "Accept": "tensor/npz"}
_PAUSE_SECONDS = 0.01


async def _large(http: aiohttp.ClientSession, stack: Stack, body: bytes, x: np.ndarray) -> int:
    url = f"{stack.url}/api/v1/models/double/predict"
    async with http.post(url, data=io.BytesIO(body), headers=_NPZ) as response:
        content = await response.read()
    if response.status != 503 and (
        response.status != 200 or not np.array_equal(np.load(io.BytesIO(content))["y"], 2 * x)
    ):
        raise BenchmarkFailed(f"a large call got {response.status} {content[:300]!r}")
    return response.status


async def _small(http: aiohttp.ClientSession, stack: Stack) -> tuple[bool, float]:
    """Whether the other model answered rightly, and in how many milliseconds."""
    start, body = time.monotonic(), b'{"items": [{"inputs": {"x": 2}}]}'
    async with http.post(f"{stack.url}/api/v1/models/other/predict", data=body) as response:
        reply = orjson.loads(await response.read())
    right = response.status == 200 and reply["results"][0]["outputs"] == {"y": 6}
    return right, (time.monotonic() - start) * 1000


async def _burst(stack: Stack, calls: int, mib: int) -> tuple[list[int], list[tuple[bool, float]]]:
    x, file = np.random.default_rng(0).random((1, mib * 2**18), np.float32), io.BytesIO()
    np.savez(file, x=x)
    body = file.getvalue()
    async with session(stack.key) as http:
        small = []
        large = asyncio.gather(*(_large(http, stack, body, x) for _ in range(calls)))
        while not large.done():
            small.append(await _small(http, stack))
            await asyncio.sleep(_PAUSE_SECONDS)
        return await large, small


def _peak_mb(pid: int) -> float:
    """The most that the process has ever had resident, as Linux records it."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@benchmark("large_calls")
@click.option("--calls", type=click.IntRange(1), default=48, help="Sent at once.")
@click.option("--mib", type=click.IntRange(1, 63), default=40, help="The size of each.")
@click.option("--bursts", type=click.IntRange(1), default=3)
def command(calls: int, mib: int, bursts: int) -> Report:
    """Send bursts of large calls to one model, and small ones to another meanwhile."""
    rows, succeeded, missed = [], [], 0
    with stacks.scratch() as folder, closing(Stack(folder)) as stack:
        stack.migrate()
        stack.start_redis()
        web = stack.start_web()
        stack.start_worker()
        stack.register("double", models.scale_onnx(folder / "double", shape=[-1]))
        stack.register("other", models.scale_onnx(folder / "other", 3))
        stack.predict("other", {"x": 2}).raise_for_status()
        at_rest = _peak_mb(web.pid)
        for burst in range(1, bursts + 1):
            statuses, small = uvloop.run(_burst(stack, calls, mib))
            counts, peak = Counter(statuses), _peak_mb(web.pid)
            progress(f"burst {burst}: {dict(counts)}")
            answered = sum(right for right, _ in small)
            succeeded.append(counts[200])
            missed += len(small) - answered
            slowest = number(max(ms for _, ms in small))
            row = burst, counts[200], counts[503], f"{answered} of {len(small)}", slowest
            rows.append([*map(str, row), number(peak)])
    head = ["burst", "succeeded", "503", "other model answered", "its slowest, ms", "peak, MB"]
    return Report(
        [
            f"{calls} calls of {mib} MiB at once. The web process began at {at_rest:.0f} MB.",
            table(head, rows),
        ],
        [
            Target("large calls that succeed, in the worst burst", min(succeeded), "at least", 1),
            Target("calls that the other model does not answer", missed, "at most", 0),
            Target("the web process's peak memory", peak / 1000, "under", 1, " GB"),
        ],
    )


if __name__ == "__main__":
    command()
