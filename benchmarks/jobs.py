"""Jobs: how they scale with the file, their speed, what they cost live callers, and kills."""

import shutil
import statistics
import time
from collections import Counter
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from batchline.client.connection import Connection
from batchline.client.jobs import RemoteJobs
from batchline.core.config.version_config import Batching
from batchline.core.data.tensors import Array
from batchline.store.telemetry.counters import read_counts
from benchmarks import BenchmarkFailed, stacks, usage, workloads
from benchmarks.markdown import number, spread, table
from benchmarks.report import Report, Target, benchmark, progress
from inference.observability.metrics import BATCH_SIZE
from tests.support.models import scale_onnx
from tests.support.processes import wait_until
from tests.support.stack import Stack
from workers.scheduling.yielding import LIVE_SECONDS

_BATCH = Batching().max_items
_WIDE_ROWS = 2**16
_LIVE_CALLS = 600
_LIVE_PAUSE_SECONDS = 0.005


class _Bench:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        connection = Connection(stack.url, stack.key)
        connection.retries = 12
        self.jobs = RemoteJobs(connection)
        self._models: dict[str, onnxruntime.InferenceSession] = {}

    def model(self, name: str) -> onnxruntime.InferenceSession:
        """A workload's model, registered with no config, and loaded here too."""
        if name not in self._models:
            path = workloads.prepare(name, self.stack.folder).model
            self.stack.register(name, path)
            self._models[name] = onnxruntime.InferenceSession(path)
        return self._models[name]

    def file(self, name: str, rows: int, width: int) -> tuple[Path, Array]:
        """CSV with a column an element, or Parquet with one column of lists."""
        path, x = self.stack.folder / name, np.random.default_rng(0).random((rows, width), "f4")
        if path.suffix == ".csv":
            pyarrow.csv.write_csv(pa.table({f"f{at}": x[:, at] for at in range(width)}), path)
        else:
            pq.write_table(
                pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), width)}), path
            )
        return path, x

    def finish(self, job: Any) -> tuple[float, Path]:
        """The seconds from when the job was made until its output was whole, and that output."""
        job = self.jobs.wait(job["id"], 300)
        if job["status"] != "done" or job["errors"]:
            raise BenchmarkFailed(f"a job did not succeed: {job}")
        output = self.stack.folder / f"{job['id']}.{job['format']}"
        self.jobs.download(job["id"], output)
        began, ended = (datetime.fromisoformat(job[at]) for at in ("created_at", "ended_at"))
        return (ended - began).total_seconds(), output

    def feeders(self) -> list[psutil.Process]:
        return [child for child in self.stack.web.children() if "inference.jobs" in child.cmdline()]


def _check(column: pa.ChunkedArray, expected: Array) -> None:
    found = np.asarray(column.combine_chunks().flatten())
    if found.size != expected.size or not np.allclose(found, expected.ravel(), atol=1e-5):
        raise BenchmarkFailed("a job's results differ from ONNX Runtime's")


def _size(bench: _Bench) -> Report:
    stack, session = bench.stack, bench.model("tiny")

    def run(rows: int) -> tuple[float, float, float]:
        path, x = bench.file("tiny.csv", rows, 4)
        processes = usage.family([stack.web.pid, stack.worker.pid, stack.redis.pid])
        feeders, peaks = bench.feeders(), [0.0, 0.0]
        job = bench.jobs.create("tiny", path)
        while bench.jobs.get(job["id"])["ended_at"] is None:
            for _ in range(5):
                for at, group in enumerate((feeders, processes)):
                    peaks[at] = max(peaks[at], sum(p.memory_info().rss for p in group) / 2**20)
                time.sleep(0.04)
        seconds, output = bench.finish(job)
        outputs = pyarrow.json.read_json(output).flatten()["outputs.y"]
        _check(outputs, session.run(None, {"x": x})[0])
        return seconds, peaks[0], peaks[1]

    run(1000)
    small, large = run(100_000), run(1_000_000)
    head = ("`tiny`, CSV to JSON Lines", "seconds", "the feeder's peak, MiB", "all processes', MiB")
    rows = [("100,000 rows", *map(number, small)), ("1,000,000 rows", *map(number, large))]
    names = (("time", 12), ("the feeder's memory", 1.2), ("all processes' memory", 1.2))
    targets = [
        Target(f"1,000,000 rows ÷ 100,000: {name}", large[at] / small[at], "at most", bound)
        for at, (name, bound) in enumerate(names)
    ]
    return Report([table(head, rows)], targets)


def _bare(session: onnxruntime.InferenceSession, x: Array) -> tuple[float, Array]:
    started = time.perf_counter()
    y = [session.run(None, {"x": x[at : at + _BATCH]})[0] for at in range(0, len(x), _BATCH)]
    return time.perf_counter() - started, np.concatenate(y)


def _speed(bench: _Bench) -> Report:
    session = bench.model("wide")
    bench.finish(bench.jobs.create("wide", bench.file("warm.parquet", 1000, 256)[0]))
    path, x = bench.file("wide.parquet", _WIDE_ROWS, 256)
    bare, job = [], []
    for _ in range(2):
        seconds, expected = _bare(session, x)
        bare.append(len(x) / seconds)
        seconds, output = bench.finish(bench.jobs.create("wide", path, format="parquet"))
        job.append(len(x) / seconds)
        _check(pq.read_table(output)["y"], expected)
    rows = [
        ("a bare loop, rows in memory", spread(bare)),
        ("a job, Parquet to Parquet", spread(job)),
    ]
    ratio = statistics.median(job) / statistics.median(bare)
    return Report(
        [table((f"`wide`, in batches of {_BATCH}", "rows/s"), rows)],
        [Target("a job ÷ the bare loop", ratio, "at least", 0.8)],
    )


def _live(bench: _Bench) -> Report:
    stack, session = bench.stack, bench.model("wide")
    path, x = bench.file("wide.parquet", 2 * _WIDE_ROWS, 256)
    batch_ms = _bare(session, x[: 100 * _BATCH])[0] * 10
    item = {"x": x[0].tolist()}

    def latencies(calls: int) -> Array:
        spent = []
        for pause in np.random.default_rng(0).exponential(_LIVE_PAUSE_SECONDS, calls):
            time.sleep(pause)
            started = time.perf_counter()
            stack.predict("wide", item).raise_for_status()
            spent.append(1000 * (time.perf_counter() - started))
        return np.percentile(spent, [50, 99])

    def counts() -> Counter[str]:
        return read_counts(stack.redis_client())["wide@1"]

    def mean_batch(since: Counter[str], live: int) -> float:
        added = counts() - since
        return (BATCH_SIZE.total(added) - live) / (BATCH_SIZE.count(added) - live)

    latencies(50)
    idle = latencies(_LIVE_CALLS)
    # For this long after a live call, the worker keeps a job's batches small.
    time.sleep(LIVE_SECONDS)
    job = bench.jobs.create("wide", path, format="parquet")
    wait_until(lambda: bench.jobs.get(job["id"])["done_rows"] > 10_000, "the job", interval=0.2)
    before = counts()
    time.sleep(1)
    alone = mean_batch(before, 0)
    latencies(50)
    before = counts()
    busy = latencies(_LIVE_CALLS)
    shrunk = mean_batch(before, _LIVE_CALLS)
    if bench.jobs.get(job["id"])["done_rows"] == len(x):
        raise BenchmarkFailed("the job ended before the live calls did")
    bench.jobs.cancel(job["id"])
    head = ("`wide`", "live median, ms", "live p99, ms", "rows in the job's batches")
    rows = [
        ("live calls alone", *map(number, idle), ""),
        ("the job alone", "", "", number(alone)),
        ("both", *map(number, busy), number(shrunk)),
    ]
    rise = f"the rise of live p99 ÷ a full batch's time, {number(batch_ms)} ms"
    return Report(
        [table(head, rows)],
        [
            Target(rise, (busy[1] - idle[1]) / batch_ms, "at most", 1),
            Target("the job's batches beside live calls ÷ alone", shrunk / alone, "under", 0.5),
        ],
    )


def _kills(bench: _Bench) -> Report:
    stack, rows = bench.stack, 600_000
    # Elementwise, since a product of matrices rounds otherwise when a killed batch is run singly.
    stack.register("double", scale_onnx(stack.folder / "double", shape=[4]))
    path, _ = bench.file("double.csv", rows, 4)
    _, expected = bench.finish(bench.jobs.create("double", path))

    def worker() -> None:
        stack.worker.kill()
        stack.start_worker()

    def feeder() -> None:
        for process in bench.feeders():
            process.kill()

    def redis() -> None:
        stack.redis.kill()
        for data in (stack.home / "redis").glob("*"):
            if data.name.startswith(("appendonly", "dump")):
                shutil.rmtree(data) if data.is_dir() else data.unlink()
        stack.start_redis()

    def web() -> None:
        stack.web.kill()
        stack.start_web(port=stack.web.port)

    job, done = bench.jobs.create("double", path), 0
    for kill in (worker, feeder, redis, web):
        while (now := bench.jobs.get(job["id"]))["done_rows"] <= done and not now["ended_at"]:
            time.sleep(0.05)
        if now["done_rows"] == rows or now["ended_at"]:
            raise BenchmarkFailed(f"the job ended before its {kill.__name__} was killed: {now}")
        progress(f"killing the {kill.__name__} at row {now['done_rows']}")
        kill()
        # What it reports next may be from before the kill.
        time.sleep(0.5)
        done = bench.jobs.get(job["id"])["done_rows"]
    _, output = bench.finish(job)
    lines = [each.read_bytes().splitlines() for each in (expected, output)]
    differing = (
        rows - sum(a == b for a, b in zip(*lines, strict=False)) + max(len(lines[1]) - rows, 0)
    )
    killed = "the worker, the feeder, Redis (with its data) and the web process were killed"
    return Report(
        [], [Target(f"lines of {rows:,} that differ after {killed}", differing, "at most", 0)]
    )


_PARTS = {"size": _size, "speed": _speed, "live": _live, "kills": _kills}


@benchmark("jobs")
@click.option("--only", type=click.Choice(list(_PARTS)), multiple=True, help="Default: all.")
def command(only: tuple[str, ...]) -> Report:
    """Measure jobs on one web process, one worker and Redis."""
    with stacks.scratch() as folder, closing(Stack(folder)) as stack:
        stack.start_redis()
        stack.migrate()
        stack.start_worker()
        stack.start_web()
        bench, reports = _Bench(stack), []
        for name in only or _PARTS:
            progress(f"measuring: {name}")
            reports.append(_PARTS[name](bench))
            progress(str(reports[-1]))
    blocks = [block for report in reports for block in report.blocks]
    return Report(blocks, [target for report in reports for target in report.targets])


if __name__ == "__main__":
    command()
