"""The latency of the iris demo, alone and beside a model that takes 3 s."""

import asyncio
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import orjson
import uvloop

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.proof.callers import session
from benchmarks.report import Report, Target, progress
from benchmarks.side_by_side import slow_model
from tests.support.models import tensor

_SLOW_SECONDS = 3
_CALLS_PER_SECOND = 100
# The slow model's manner, and the row's name.
_CASES = {"": "alone", "sleep": "beside a model that sleeps", "spin": "beside a model that spins"}
_SLOW_CONFIG = {
    "signature": {"inputs": [tensor("task", "STRING")], "outputs": [tensor("times", "FP64", [3])]},
    "batching": {"max_items": 1, "concurrency": 1},
}
_FLOWERS = (
    ("setosa", [5.1, 3.5, 1.4, 0.2]),
    ("versicolor", [5.7, 2.8, 4.1, 1.3]),
    ("virginica", [7.7, 3.0, 6.1, 2.3]),
)


def measure(folder: Path, rounds: int, seconds: float) -> Report:
    latencies: dict[str, list[float]] = {manner: [] for manner in _CASES}
    with stacks.up(folder, "--demo", "--workers", 1) as stack:
        (folder / "slow").mkdir()
        shutil.copy(slow_model.__file__, folder / "slow" / "model.py")
        stack.register("slow", folder / "slow", _SLOW_CONFIG, trust_code=True)
        uvloop.run(_round(stack.url, stack.key, "", 0.5))
        for turn in range(rounds):
            for manner, name in _CASES.items():
                found = uvloop.run(_round(stack.url, stack.key, manner, seconds))
                progress(f"round {turn + 1}: {name}: p99 {number(np.percentile(found, 99))} ms")
                latencies[manner] += found
    figures = {manner: np.percentile(each, [50, 99, 100]) for manner, each in latencies.items()}
    rows = [(name, *map(number, figures[manner])) for manner, name in _CASES.items()]
    return Report(
        [table(("the iris demo", "median, ms", "p99, ms", "slowest, ms"), rows)],
        [
            Target(f"iris p99 {name}", figures[manner][1], "under", 50, " ms")
            for manner, name in _CASES.items()
            if manner
        ],
    )


def check_busy(manner: str, runs: Sequence[Sequence[float]], start: float, end: float) -> None:
    """Fail unless the slow model's runs fill the time from `start` to `end`, in their manner."""
    busy = sum(max(0, min(last, end) - max(first, start)) for first, last, _ in runs)
    share = busy / (end - start)
    if share < 0.9:
        raise BenchmarkFailed(f"the slow model was busy for only {share:.0%} of a round")
    core = sum(cpu for _, _, cpu in runs) / sum(last - first for first, last, _ in runs)
    if manner == "spin" and core < 0.5:
        raise BenchmarkFailed(f"the model that spins had only {core:.0%} of a core")


async def _round(url: str, key: str, manner: str, seconds: float) -> list[float]:
    """Return the milliseconds of each call to the demo, while the slow model is kept busy."""
    runs: list[list[float]] = []
    start = time.monotonic() + 0.3
    async with session(key) as http, asyncio.TaskGroup() as tasks:

        async def keep_busy() -> None:
            while time.monotonic() < start + seconds:
                task = {"task": f"{manner} {_SLOW_SECONDS}"}
                runs.append((await _predict(http, url, "slow", task))["times"])

        async def call(due: float, label: str, measurements: list[float]) -> float:
            await asyncio.sleep(due - time.monotonic())
            outputs = await _predict(http, url, "iris-demo", {"measurements": measurements})
            if outputs["label"] != label:
                raise BenchmarkFailed(f"the demo took a {label} for a {outputs['label']}")
            return 1000 * (time.monotonic() - due)

        if manner:
            tasks.create_task(keep_busy())
        # Calls start on time whatever became of earlier ones, so a stall counts in every call.
        times = np.random.default_rng(0).uniform(0, seconds, int(seconds * _CALLS_PER_SECOND))
        calls = [
            tasks.create_task(call(start + after, *_FLOWERS[index % len(_FLOWERS)]))
            for index, after in enumerate(times.tolist())
        ]
    if manner:
        check_busy(manner, runs, start, start + seconds)
    return [each.result() for each in calls]


async def _predict(http: aiohttp.ClientSession, url: str, model: str, inputs: object) -> Any:
    body = orjson.dumps({"items": [{"inputs": inputs}]})
    async with http.post(f"{url}/api/v1/models/{model}/predict", data=body) as response:
        content = await response.read()
    if response.status != 200:
        raise BenchmarkFailed(f"{model} answered {response.status} {content[:300]!r}")
    return orjson.loads(content)["results"][0]["outputs"]
