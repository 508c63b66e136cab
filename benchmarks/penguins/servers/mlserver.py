"""MLServer's own scikit-learn runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchline.core.system.machine import usable_cores
from benchmarks.penguins.servers import LIBRARIES
from benchmarks.penguins.wires import MLSERVER
from benchmarks.servers import Route, Server, mlserver
from benchmarks.tunings import Tuning
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = mlserver.ROWS
# Its parallel workers do not start on a later uvloop.
_REQUIREMENTS = ["mlserver-sklearn==1.7.1", "uvloop<0.22", *LIBRARIES]
# About one call of the model, during which the next batch gathers.
_WAIT_MS = 10


def tunings(each: Prepared) -> list[Tuning]:
    half, whole = each.workload.batches
    return [Tuning(1), Tuning(whole, _WAIT_MS), Tuning(half, _WAIT_MS, usable_cores())]


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    model = {
        "implementation": "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": str(each.model), "extra": {"predict_fn": "predict_proba"}},
    }
    port = free_port()
    with mlserver.start(model, _REQUIREMENTS, tuning, folder, port, {}) as process:
        url = f"http://127.0.0.1:{port}/v2/models/model/infer"
        yield Server([Route("mlserver", url, MLSERVER)], [process.pid])
