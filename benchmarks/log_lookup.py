"""The time to find one request among ten million items in the prediction log."""

import time

import click

from benchmarks import BenchmarkFailed, stacks, workloads
from benchmarks.markdown import spread, table
from benchmarks.report import Report, Target, benchmark

# Each item is a request of its own, with an id of its own. A file has what two seconds of `tiny`
# would give it. It prints a key, and an id from each file.
_FILL = """
import os, time
import numpy as np
from batchline.core.data.items import Block, Items
from inference.quality.log.entry import LogEntry
from inference.quality.log.writer import write
from registry.auth.keys import create_key
from registry.models import ModelVersion

version, rows = ModelVersion.objects.get(), {rows}
print(create_key("log", scope="manage", may_read_log=True)[1])
random, indexes = np.random.default_rng(0), list(range(rows))
for file in range({files}):
    ids = os.urandom(16 * rows).hex(" ", 16).split()
    own = [f"order-{{file * rows + index}}" for index in indexes]
    inputs = [Block(indexes, {{"x": random.random((rows, 4), np.float32)}})]
    results = Items(rows, [Block(indexes, {{"y": random.random((rows, 3), np.float32)}})])
    write(version, [LogEntry(ids, rows, inputs, results, time.time(), item_ids=own)])
    print(ids[file])
"""
_FILE_ROWS = 50_000


@benchmark("log_lookup")
@click.option("--items", type=click.IntRange(_FILE_ROWS), default=10_000_000)
@click.option("--rounds", "count", type=click.IntRange(1), default=5)
def command(items: int, count: int) -> Report:
    """Measure look-ups through the API, each of another id. The first of all is counted too."""
    files = items // _FILE_ROWS
    with stacks.scratch() as folder, stacks.up(folder / "run") as stack:
        stack.register("tiny", workloads.prepare("tiny", folder).model, {"log": {}})
        key, *ids = stack.python(_FILL.format(rows=_FILE_ROWS, files=files)).split()
        size = sum(path.stat().st_size for path in stack.home.rglob("*.parquet"))

        def seconds(id: str, expected: list[str]) -> float:
            began = time.perf_counter()
            reply = stack.http.get(
                f"/api/v1/lookup/{id}", headers={"Authorization": f"Bearer {key}"}
            )
            took = time.perf_counter() - began
            if [item["request_id"] for item in reply.json().get("logged", ())] != expected:
                raise BenchmarkFailed(f"{id} gave {reply.text[:300]}")
            return took

        # Django loads its routes on the first call to any of them.
        stack.http.get("/api/v1/models", headers=stack.manage_headers)
        chosen = [turn * files // count for turn in range(count)]
        times = {
            "a request's id": [seconds(ids[at], [ids[at]]) for at in chosen],
            "an item's own id": [
                seconds(f"order-{at * _FILE_ROWS + at}", [ids[at]]) for at in chosen
            ],
            "an id that is not there": [seconds(f"none-{at}", []) for at in chosen],
        }
    rows = [(name, spread(each)) for name, each in times.items()]
    about = f"{files * _FILE_ROWS:,} items, in {files} files of {size / 1e6:,.0f} MB in all."
    slowest = max(map(max, times.values()))
    target = Target("The slowest look-up", slowest, "at most", 1, " s")
    return Report([table(("look-up by", "seconds"), rows), about], [target])


if __name__ == "__main__":
    command()
