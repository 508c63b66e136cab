"""MLServer with inference in its web process, its fastest setting."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, batchings, variables
from benchmarks.wires import RAW, V2
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"mlserver": "MLServer 1.7.1"}
# MLServer does not ask for httptools, but its uvicorn is faster with it.
_REQUIREMENTS = ["mlserver==1.7.1", "httptools", ONNX_RUNTIME]


def tunings(each: Prepared) -> list[Tuning]:
    return batchings(each, shortest_wait_ms=1)


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": free_port(),
        "parallel_workers": 0,
        "debug": False,
        "metrics_endpoint": None,
        "gzip_enabled": False,
    }
    model = {
        "name": "model",
        "implementation": "benchmarks.peers.mlserver_onnx.OnnxModel",
        "max_batch_size": tuning.batch,
        "max_batch_time": (tuning.wait_ms or 0) / 1000,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(model))
    command = [environment("mlserver", _REQUIREMENTS) / "mlserver", "start", folder]
    path, wire = ("/raw", RAW) if each.workload.binary else ("/v2/models/model/infer", V2)
    with stacks.peer(command, folder / "log", env, f"{url}/v2/models/model/ready") as process:
        yield Server([Route("mlserver", url + path, wire)], [process.pid])
