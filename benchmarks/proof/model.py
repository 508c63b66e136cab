"""A `python` version with known, distinct answers. It sleeps in place of computing."""

import os
import time
from pathlib import Path
from typing import Any

import batchline

FIRST_ITEM = 10**9


def answer(x: Any) -> Any:
    """One to one, and beyond what a double holds exactly."""
    return x * 1_000_003 + 2**60


class Known(batchline.Runtime):
    def load(self, path: Path, device: str) -> None:
        self._pause = float((path / "pause-seconds").read_text())

    def predict(self, inputs: dict[str, Any]) -> dict[str, Any]:
        time.sleep(self._pause)
        # Without a mark of the run, a result that was overwritten would look like the first one.
        # Registration's own items, which are small, get none: it expects to see no difference.
        mark = [os.getpid(), time.monotonic_ns()]
        runs = [mark if x >= FIRST_ITEM else [0, 0] for x in inputs["x"].tolist()]
        return {"y": answer(inputs["x"]), "run": runs}
