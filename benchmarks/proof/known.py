"""Registers the model with known answers, and numbers its items."""

import shutil
from collections.abc import Iterable, Iterator

from benchmarks.proof import model
from tests.support.stack import Stack

NAME = "known"
_SIGNATURE = {
    "inputs": [{"name": "x", "datatype": "INT64", "shape": []}],
    "outputs": [
        {"name": "y", "datatype": "INT64", "shape": []},
        {"name": "run", "datatype": "INT64", "shape": [2]},
    ],
}


def register(
    stack: Stack, pause_ms: float, *, name: str = NAME, pool: str = "default", **batching: int
) -> str:
    """Return the new version as `name@N`. Each batch takes `pause_ms`, whatever its size."""
    source = stack.folder / NAME
    source.mkdir(exist_ok=True)
    shutil.copy(model.__file__, source / "model.py")
    (source / "pause-seconds").write_text(str(pause_ms / 1000))
    config = {"runtime": "python", "signature": _SIGNATURE, "batching": batching, "pool": pool}
    return str(stack.register(name, source, config, trust_code=True))


def numbered(sizes: Iterable[int], total: int, skip: int = 0) -> Iterator[range]:
    """Requests of these sizes with `total` items in all, each a value that no other has."""
    start = model.FIRST_ITEM + skip
    end = start + total
    for size in sizes:
        if start >= end:
            return
        yield range(start, min(start + size, end))
        start += size
