"""batchline with a canary that takes a tenth of the requests, to show what a canary costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from batchline import Client
from benchmarks import BenchmarkFailed, stacks
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared

ROWS = {"v2-canary": f"{batchline.ROWS['v2']}, a canary at 10%"}


def tunings(each: Prepared) -> list[Tuning]:
    return [Tuning()] if each.name == "tiny" else []


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    with stacks.up(folder) as stack, Client(stack.url, stack.manage_key) as client:
        for _ in range(2):
            stack.register(each.name, each.model, batchline.config(each))
        client.set_challenger(each.name, "live", "canary", 2, percent=10)
        route = replace(batchline.routes(stack, each)[0], row="v2-canary")
        yield Server([route], [stack.up.pid])
        if not client.challenger(each.name, "live", "canary")["arms"]["canary"]["requests"]:
            raise BenchmarkFailed("the canary got no request")
