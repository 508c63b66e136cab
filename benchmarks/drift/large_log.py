"""Times `batchline drift` on a large log, and reads the command's peak memory."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from batchline.client.example.sampling import sample_example
from batchline.core.config.options import to_data
from benchmarks import BenchmarkFailed, stacks
from benchmarks.drift.tables import MadeUp
from tests.support.stack import Stack

_FILE_ROWS, _REQUEST_ROWS = 50_000, 10
_MOVED = "log-normal"


class Run(NamedTuple):
    rows: int
    seconds: float
    peak_bytes: int


def fill(rows: int) -> None:
    """Log that many rows over the last hours, a quarter of them in the last. It needs Django."""
    from registry.versions.samples import add_sample
    from tests.support.prediction_log import bare_version, log_items

    table = MadeUp()
    sample = sample_example(table.draw(20_000), None, keep_rows=True)
    inputs = [to_data(replace(spec, nullable=True)) for spec in sample.columns]
    add_sample(version := bare_version("large", {"inputs": inputs}), sample)
    columns, files = table.draw(_FILE_ROWS, _MOVED), rows // _FILE_ROWS
    for at in range(files):
        ids = [f"{at}-{n}" for n in range(_FILE_ROWS // _REQUEST_ROWS)]
        when = datetime.now(UTC) - timedelta(hours=5 * (at >= files // 4))
        log_items(version, columns, {}, request_ids=ids, at=when)


def runs(rows: int) -> Iterator[Run]:
    """Yield a run on a quarter of the log, and one on the whole."""
    with stacks.scratch() as folder, closing(Stack(folder, PYTHONPATH=stacks.ROOT)) as stack:
        stack.start_redis()
        stack.migrate()
        stack.python(f"from benchmarks.drift.large_log import fill; fill({rows})")
        for hours, expected in ((1, rows // 4), (24, rows)):
            since = f"{datetime.now(UTC) - timedelta(hours=hours):%Y-%m-%dT%H:%M:%S}"
            began, peak = time.perf_counter(), 0
            command = stack.start("drift", "large@1", "--json", "--since", since)
            while command.alive:
                with suppress(psutil.Error):
                    peak = max(peak, psutil.Process(command.pid).memory_info().rss)
                time.sleep(0.01)
            seconds, report = time.perf_counter() - began, json.loads(command.log)
            drifted = [column["name"] for column in report["columns"] if column["drifted"]]
            if (report["rows"], drifted) != (expected, [_MOVED]):
                raise BenchmarkFailed(f"it read {report['rows']} rows, and named {drifted}")
            yield Run(expected, seconds, peak)
