"""batchline with `max_items: 1`, to show what batching across callers is worth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared

ROWS = {f"{row}-unbatched": f"{title}, `max_items: 1`" for row, title in batchline.ROWS.items()}


def tunings(each: Prepared) -> list[Tuning]:
    return [Tuning(1)] if each.name == "wide" else []


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    with batchline.serve(each, tuning, folder) as server:
        routes = [replace(route, row=f"{route.row}-unbatched") for route in server.routes]
        yield replace(server, routes=routes)
