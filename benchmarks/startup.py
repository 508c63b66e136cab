"""How long `up` takes to be ready in a new home, and what it holds once idle."""

import statistics
import time
from contextlib import closing
from pathlib import Path

from benchmarks import stacks, usage
from benchmarks.markdown import spread
from benchmarks.report import Report, Target
from tests.support.processes import free_port
from tests.support.stack import Stack

_IDLE_SECONDS = 2


def measure(folder: Path, rounds: int) -> Report:
    seconds, megabytes = zip(*(_start(folder / f"up-{n}") for n in range(rounds)), strict=True)
    text = (
        f"In a new home, `up --demo` is ready in {spread(seconds)} s, and then idles in "
        f"{spread(megabytes)} MB (PSS of all its processes, Redis included)."
    )
    targets = [
        Target("`up`: time to ready", statistics.median(seconds), "under", 10, " s"),
        Target("`up`: idle memory", statistics.median(megabytes), "under", 500, " MB"),
    ]
    return Report([text], targets)


def _start(folder: Path) -> tuple[float, float]:
    with closing(Stack(folder)) as stack:
        port, began = free_port(), time.perf_counter()
        up = stack.start("up", "--demo", "--port", port)
        up.wait_until(lambda: "batchline is ready" in up.log, "it says that it is ready")
        up.wait_until(lambda: stacks.status_of(f"http://127.0.0.1:{port}/readyz") == 200, "/readyz")
        seconds = time.perf_counter() - began
        time.sleep(_IDLE_SECONDS)
        return seconds, usage.pss_bytes([up.pid]) / 1e6
