"""A million labels among ten million logged items: the time and the memory that they take."""

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import table
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import BATCHLINE, Stack

_FILE_ROWS, _REQUEST_ITEMS = 100_000, 10


def make_log(folder: str, items: int, every: int) -> None:
    """Log a month of a classifier's answers. Save every so many with a label, for the judge."""
    from tests.support.feedback import classifier
    from tests.support.prediction_log import log_items

    version, random, labelled = classifier(), np.random.default_rng(0), []
    for start in range(0, items, _FILE_ROWS):
        ids = np.array([random.bytes(16).hex() for _ in range(_FILE_ROWS // _REQUEST_ITEMS)])
        chance, names = random.random(_FILE_ROWS), np.array(["no", "yes"], object)
        outputs = {"label": names[(chance > 0.5) * 1], "probabilities": np.c_[1 - chance, chance]}
        at = datetime.now(UTC) - timedelta(days=29 * (1 - start / items))
        log_items(version, {"x": chance}, outputs, request_ids=ids.tolist(), at=at)
        rows = random.choice(_FILE_ROWS, _FILE_ROWS // every, replace=False)
        columns = {
            "request_id": ids[rows // _REQUEST_ITEMS],
            "id": rows % _REQUEST_ITEMS,
            "label": names[(random.random(len(rows)) < chance[rows]) * 1],
        }
        labelled.append(pa.table(columns | {"chance": chance[rows]}))
    whole = pa.concat_tables(labelled)
    pq.write_table(whole.select(["label", "chance"]), Path(folder, "judge.parquet"))
    shuffled = whole.drop_columns("chance").take(random.permutation(len(whole)))
    pyarrow.csv.write_csv(shuffled, Path(folder, "labels.csv"))


def measure(stack: Stack, *arguments: object) -> tuple[Any, float, float]:
    """Run a command, and return its JSON, its seconds and its greatest size in MB."""
    began, most = time.perf_counter(), 0
    with (out := stack.folder / "reply.json").open("w") as file:
        process = psutil.Popen([*BATCHLINE, *map(str, arguments)], env=stack.env, stdout=file)
        while process.poll() is None:
            most = max(most, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise BenchmarkFailed(f"batchline {arguments[0]} failed")
    return json.loads(out.read_text()), time.perf_counter() - began, most / 1e6


@benchmark("feedback")
@click.option("--millions", type=click.IntRange(1), default=10, help="Of logged items.")
@click.option("--every", type=click.IntRange(1), default=10, help="One in so many has a label.")
def command(millions: int, every: int) -> Report:
    """Send a shuffled file of labels, and compute the metrics of a month, on SQLite."""
    from sklearn import metrics

    with stacks.scratch() as folder:
        stack = Stack(folder)
        try:
            stack.migrate()
            call = f"make_log({str(folder)!r}, {millions * 10**6}, {every})"
            path = f"import sys; sys.path.insert(0, {str(stacks.ROOT)!r})"
            stack.python(f"{path}; from benchmarks.feedback import make_log; {call}")
            progress("the log is written")
            _, *sending = measure(stack, "feedback", "m", folder / "labels.csv", "--json")
            quality, *computing = measure(stack, "quality", "m", "--json")
        finally:
            stack.close()
        label, chance = (each.to_numpy() for each in pq.read_table(folder / "judge.parquet"))
    truth, (version,) = label == "yes", quality["versions"]
    if version["evaluated"] != len(truth):
        raise BenchmarkFailed(f"{version['evaluated']} of {len(truth)} labels were evaluated")
    expected = {
        "accuracy": metrics.accuracy_score(truth, chance > 0.5),
        "f1": metrics.f1_score(truth, chance > 0.5),
        "roc_auc": metrics.roc_auc_score(truth, chance),
        "log_loss": metrics.log_loss(truth, chance),
    }
    error = max(abs(version["metrics"][name] - value) for name, value in expected.items())
    runs = {"`batchline feedback`": sending, "`batchline quality`": computing}
    head = (f"{len(truth):,} labels, {version['logged']:,} logged items", "s", "memory, MB")
    rows = [(name, f"{seconds:.1f}", f"{size:.0f}") for name, (seconds, size) in runs.items()]
    target = Target("difference from scikit-learn's metrics, in 1e-9", error * 1e9, "at most", 1)
    return Report([table(head, rows)], [target])


if __name__ == "__main__":
    command()
