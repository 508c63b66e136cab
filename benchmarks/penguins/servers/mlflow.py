"""`mlflow models serve` on uvloop and httptools, with no signature to enforce and no access log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import BenchmarkFailed, stacks
from benchmarks.environments import environment
from benchmarks.penguins.servers import LIBRARIES
from benchmarks.penguins.wires import MLFLOW
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, on_one_and_every_core
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"mlflow": "`mlflow models serve` 3.19.0"}
_REQUIREMENTS = ["mlflow==3.19.0", "uvloop", "httptools", *LIBRARIES]
_SAVE = """
import sys, joblib, mlflow.sklearn
mlflow.sklearn.save_model(
    joblib.load(sys.argv[1]),
    sys.argv[2],
    serialization_format="cloudpickle",
    pip_requirements=[],
    pyfunc_predict_fn="predict_proba",
)
"""


def tunings(each: Prepared) -> list[Tuning]:
    # It has no batching.
    return on_one_and_every_core(each, [Tuning(1)])


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port, programs, model = free_port(), environment("mlflow", _REQUIREMENTS), folder / "model"
    url = f"http://127.0.0.1:{port}"
    env = {
        # It starts the first `uvicorn` here.
        "PATH": f"{programs}:{os.environ['PATH']}",
        "UVICORN_ACCESS_LOG": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    save = [programs / "python", "-c", _SAVE, each.model, model]
    with stacks.peer(save, folder / "save.log", env) as saving:
        if saving.wait():
            raise BenchmarkFailed(f"MLflow could not save the model:\n{saving.log}")
    command = [programs / "mlflow", "models", "serve", f"--model-uri={model}"]
    command += ["--env-manager=local", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--workers={tuning.processes}"]
    with stacks.peer(command, folder / "log", env, f"{url}/ping") as process:
        process.wait_until(
            lambda: process.log.count("startup complete") >= tuning.processes, "all have loaded"
        )
        yield Server([Route("mlflow", f"{url}/invocations", MLFLOW)], [process.pid])
