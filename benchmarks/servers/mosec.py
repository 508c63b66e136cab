"""mosec: a front end in Rust that hands bytes to Python workers."""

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

ROWS = {"mosec": "mosec 0.9.8"}
_REQUIREMENTS = ["mosec==0.9.8", "orjson", ONNX_RUNTIME]


def tunings(each: Prepared) -> list[Tuning]:
    # It starts quickly, so it can also try its shortest wait on a heavy model.
    eager = [Tuning(batch, 1) for batch in each.workload.batches if each.workload.heavy]
    return on_one_and_every_core(each, batchings(each, shortest_wait_ms=1) + eager)


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    python = environment("mosec", _REQUIREMENTS) / "python"
    command = [python, "-m", "benchmarks.peers.mosec_onnx"]
    command += ["--address=127.0.0.1", f"--port={port}", "--timeout=30000", "--log-level=warning"]
    route = Route("mosec", f"{url}/inference", RAW if each.workload.binary else PLAIN)
    with stacks.peer(command, folder / "log", env, url) as process:
        yield Server([route], [process.pid])
