"""MLServer with inference in its web process, its fastest setting, and batching on and off."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.wires import V2
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"mlserver": "MLServer 1.7.1"}
# MLServer does not ask for httptools, but its uvicorn is faster with it.
_REQUIREMENTS = ["mlserver==1.7.1", "httptools", ONNX_RUNTIME]
_BATCHING = {"off": {}, "on": {"max_batch_size": 32, "max_batch_time": 0.002}}


@contextmanager
def serve(rows: Sequence[str], workloads: Sequence[Prepared], folder: Path) -> Iterator[Server]:
    port = free_port()
    settings = {
        "host": "127.0.0.1",
        "http_port": port,
        "grpc_port": free_port(),
        "parallel_workers": 0,
        "debug": False,
        "metrics_endpoint": None,
        "gzip_enabled": False,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    models, routes = [], []
    for each in workloads:
        for switch, batching in _BATCHING.items():
            name = f"{each.name}-{switch}"
            model = {
                "name": name,
                "implementation": "benchmarks.peers.mlserver_onnx.OnnxModel",
                "parameters": {"uri": str(each.model)},
            }
            (folder / name).mkdir()
            (folder / name / "model-settings.json").write_text(json.dumps(model | batching))
            url = f"http://127.0.0.1:{port}/v2/models/{name}"
            models.append(url)
            routes.append(
                Route("mlserver", each.name, f"{url}/infer", V2, {}, f"batching {switch}")
            )
    command = [environment("mlserver", _REQUIREMENTS) / "mlserver", "start", folder]
    with stacks.peer(command, folder / "mlserver.log") as process:
        process.wait_until(
            lambda: all(stacks.status_of(f"{url}/ready") == 200 for url in models), "it is ready"
        )
        yield Server(routes, [process.pid])
