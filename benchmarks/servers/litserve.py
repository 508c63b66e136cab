"""LitServe with `fast_queue`, and as many web processes as workers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, batchings, on_one_and_every_core, variables
from benchmarks.wires import PLAIN, RAW
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"litserve": "LitServe 0.2.19"}
_REQUIREMENTS = ["litserve==0.2.19", "orjson", ONNX_RUNTIME]


def tunings(each: Prepared) -> list[Tuning]:
    # With a wait of 0 its worker spins, and takes a core from the rest.
    return on_one_and_every_core(each, batchings(each, shortest_wait_ms=1))


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    python = environment("litserve", _REQUIREMENTS) / "python"
    command = [python, "-m", "benchmarks.peers.litserve_onnx"]
    route = Route("litserve", f"{url}/predict", RAW if each.workload.binary else PLAIN)
    with stacks.peer(command, folder / "log", env, f"{url}/health") as process:
        yield Server([route], [process.pid], polls=True)
