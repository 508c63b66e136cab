"""BentoML on uvloop and httptools, which it does not ask for, and without usage reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, batchings, on_every_core, variables
from benchmarks.wires import FORM, PLAIN, RAW
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"bentoml": "BentoML 1.4.40"}
_REQUIREMENTS = ["bentoml==1.4.40", "uvloop", "httptools", "orjson", ONNX_RUNTIME]


def tunings(each: Prepared) -> list[Tuning]:
    return on_every_core(each, batchings(each, shortest_wait_ms=None))


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    env |= {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(folder)}
    program = environment("bentoml", _REQUIREMENTS) / "bentoml"
    command = [program, "serve", "benchmarks.peers.bentoml_onnx:Onnx"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    # It batches lists, so a binary tensor that is to be batched comes as a form's file.
    path, wire = (
        ("raw", FORM if tuning.batching else RAW) if each.workload.binary else ("plain", PLAIN)
    )
    route = Route("bentoml", f"{url}/{path}{'_batched' * tuning.batching}", wire)
    with stacks.peer(command, folder / "log", env, f"{url}/readyz") as process:
        yield Server([route], [process.pid])
