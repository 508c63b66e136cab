"""The version that `batchline optimize` makes of the pipeline, with no loss allowed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.penguins.servers import batchline
from benchmarks.servers import Server
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared

ROWS = {
    f"{row}-optimized": title.replace("batchline", "batchline, optimized")
    for row, title in batchline.ROWS.items()
}
tunings = batchline.tunings


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    with batchline.serve(each, tuning, folder, optimize=True) as server:
        routes = [replace(route, row=f"{route.row}-optimized") for route in server.routes]
        yield replace(server, routes=routes)
