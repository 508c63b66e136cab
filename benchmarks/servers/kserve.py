"""KServe's Python server on its v1 route, which spares it the pydantic models of `/v2`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, on_every_core, variables
from benchmarks.wires import PLAIN, RAW
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"kserve": "KServe 0.21.0"}
_REQUIREMENTS = ["kserve==0.21.0", ONNX_RUNTIME]


def tunings(each: Prepared) -> list[Tuning]:
    # KServe's batcher is a sidecar that Kubernetes adds, and no part of the package.
    return on_every_core(each, [Tuning(1)])


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    python = environment("kserve", _REQUIREMENTS) / "python"
    command = [python, "-m", "benchmarks.peers.kserve_onnx", "--configure_logging=false"]
    route = Route("kserve", f"{url}/v1/models/model:predict", PLAIN)
    if each.workload.binary:
        # It reads application/octet-stream as JSON, and leaves a type that it does not know.
        route = Route("kserve", route.url, RAW, {"Content-Type": "application/x-tensor"})
    with stacks.peer(command, folder / "log", env, f"{url}/v1/models/model") as process:
        yield Server([route], [process.pid])
