"""`batchline up` with its defaults, and the pipeline registered from memory with no config."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import joblib

from batchline import Client
from benchmarks import stacks
from benchmarks.penguins.wires import NATIVE, V2
from benchmarks.penguins.workload import split
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared

ROWS = batchline.ROWS
tunings = batchline.tunings


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path, optimize: bool = False) -> Iterator[Server]:
    with stacks.up(folder) as stack, Client(stack.url, stack.manage_key) as client:
        ref = client.register(each.name, joblib.load(each.model), example=split()[0])
        if optimize:
            ref = stacks.optimized(client, ref)
        v2, drf = batchline.routes(stack, replace(each, name=ref))
        yield Server([replace(v2, wire=V2), replace(drf, wire=NATIVE)], [stack.up.pid])
