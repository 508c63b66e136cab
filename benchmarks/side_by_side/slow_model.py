"""A `python` version that sleeps or spins for as long as an item says, and reports that it did."""

import time
from typing import Any

import batchline


class Slow(batchline.Runtime):
    def predict(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {"times": [_work(task) for task in inputs["task"]]}


def _work(task: str) -> list[float]:
    """Do a task such as "spin 3". Return its start, its end and its CPU time, in seconds."""
    manner, _, seconds = task.partition(" ")
    # Registration's own items must give the same answer each time.
    if manner not in ("sleep", "spin"):
        return [0.0, 0.0, 0.0]
    start, cpu = time.monotonic(), time.thread_time()
    if manner == "sleep":
        time.sleep(float(seconds))
    while time.monotonic() < start + float(seconds):
        pass
    return [start, time.monotonic(), time.thread_time() - cpu]
