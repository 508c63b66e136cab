"""batchline tracing 1% of the requests to a collector on loopback, to show what tracing costs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks import stacks
from benchmarks.servers import Server, batchline
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from tests.support.receiver import Receiver

ROWS = {"v2-traced": f"{batchline.ROWS['v2']}, tracing 1%"}
_SAMPLING = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": 0.01}


def tunings(each: Prepared) -> list[Tuning]:
    return [Tuning()] if each.name == "tiny" else []


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    with (
        Receiver() as collector,
        stacks.up(folder, BATCHLINE_TRACES_URL=collector.url, **_SAMPLING) as stack,
    ):
        stack.register(each.name, each.model, batchline.config(each))
        route = replace(batchline.routes(stack, each)[0], row="v2-traced")
        yield Server([route], [stack.up.pid])
        # A figure for tracing that sent nothing would mean nothing.
        collector.wait(1)
