"""`batchline up` with its default settings, API keys on, and the workload's threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import stacks
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning
from benchmarks.wires import NATIVE, V2, V2_BINARY
from benchmarks.workloads import Prepared
from tests.support.stack import Stack

ROWS = {"v2": "batchline, `/v2`", "drf": "batchline, DRF route"}


def tunings(each: Prepared) -> list[Tuning]:
    return [Tuning()]


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    with stacks.up(folder) as stack:
        batching = {"batching": {"max_items": tuning.batch}} if tuning.batch else {}
        stack.register(each.name, each.model, config(each) | batching)
        yield Server(routes(stack, each), [stack.up.pid])


def config(each: Prepared) -> dict[str, Any]:
    threads = each.workload.threads
    return {"runtime_options": {"threads": threads}} if threads else {}


def routes(stack: Stack, each: Prepared) -> list[Route]:
    """To the model that has the workload's name."""
    headers = {"Authorization": f"Bearer {stack.key}"}
    wire = V2_BINARY if each.workload.binary else V2
    return [
        Route("v2", f"{stack.url}/v2/models/{each.name}/infer", wire, headers),
        Route("drf", f"{stack.url}/api/v1/models/{each.name}/predict", NATIVE, headers),
    ]
