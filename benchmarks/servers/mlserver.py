"""MLServer with inference in its web process, its fastest setting."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, batchings, variables
from benchmarks.wires import RAW, V2
from benchmarks.workloads import Prepared
from tests.support.processes import Process, free_port

ROWS = {"mlserver": "MLServer 1.7.1"}
# MLServer does not ask for httptools, but its uvicorn is faster with it.
_REQUIREMENTS = ["mlserver==1.7.1", "httptools"]


def tunings(each: Prepared) -> list[Tuning]:
    return batchings(each, shortest_wait_ms=1)


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    model = {"implementation": "benchmarks.peers.mlserver_onnx.OnnxModel"}
    path, wire = ("/raw", RAW) if each.workload.binary else ("/v2/models/model/infer", V2)
    with start(model, [ONNX_RUNTIME], tuning, folder, port, env) as process:
        yield Server([Route("mlserver", url + path, wire)], [process.pid])


def start(
    model: Mapping[str, object],
    needs: Sequence[str],
    tuning: Tuning,
    folder: Path,
    port: int,
    env: dict[str, str],
) -> AbstractContextManager[Process]:
    """MLServer with one model, named `model`, which has these settings and needs these packages."""
    settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": free_port(),
        "parallel_workers": tuning.processes if tuning.processes > 1 else 0,
        "debug": False,
        "metrics_endpoint": None,
        "gzip_enabled": False,
    }
    batching = {"max_batch_size": tuning.batch, "max_batch_time": (tuning.wait_ms or 0) / 1000}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps({"name": "model", **model, **batching}))
    command = [environment("mlserver", [*_REQUIREMENTS, *needs]) / "mlserver", "start", folder]
    ready = f"http://127.0.0.1:{port}/v2/models/model/ready"
    return stacks.peer(command, folder / "log", env, ready)
