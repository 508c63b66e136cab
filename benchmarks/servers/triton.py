"""Triton's own server, from the wheel `nvidia-pytriton`.

The wheel has no ONNX back end, only the Python one. The model runs directly in that, without the
further process and socket that the PyTriton library would put behind it.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import stacks
from benchmarks.environments import ONNX_RUNTIME, environment
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, batchings, on_one_and_every_core, variables
from benchmarks.wires import V2, V2_BINARY
from benchmarks.workloads import Prepared
from tests.support.processes import free_port

ROWS = {"triton": "Triton (PyTriton 0.7.0)"}
_REQUIREMENTS = ["nvidia-pytriton==0.7.0", ONNX_RUNTIME]
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def tunings(each: Prepared) -> list[Tuning]:
    return on_one_and_every_core(each, batchings(each, shortest_wait_ms=0))


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    port = free_port()
    url, env = f"http://127.0.0.1:{port}", variables(each, tuning, port)
    programs = environment("triton", _REQUIREMENTS)
    packages = programs.parent / f"lib/python{_PYTHON}/site-packages"
    triton, model = packages / "pytriton" / "tritonserver", folder / "models" / "model"
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(_config(each, tuning))
    peers = shutil.copytree(stacks.ROOT / "benchmarks/peers", model / "1/benchmarks/peers")
    shutil.copy(peers / "triton_onnx.py", model / "1/model.py")
    for part in ("backends/python", f"python_backend_stubs/{_PYTHON}"):
        shutil.copytree(triton / part, folder / "backends" / "python", dirs_exist_ok=True)
    env |= {
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib:{packages}/nvidia_pytriton.libs",
        # The back end takes the packages of the first Python here, and ignores PYTHONPATH.
        "PATH": f"{programs}:{os.environ['PATH']}",
    }
    memory = f"batchline-benchmark-{port}-"
    command = [
        triton / "bin" / "tritonserver",
        f"--model-repository={model.parent}",
        f"--backend-directory={folder / 'backends'}",
        f"--backend-config=python,shm-region-prefix-name={memory}",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--disable-auto-complete-config",
        "--allow-grpc=false",
        "--allow-metrics=false",
    ]
    wire = V2_BINARY if each.workload.binary else V2
    try:
        with stacks.peer(command, folder / "log", env, f"{url}/v2/models/model/ready") as process:
            yield Server([Route("triton", f"{url}/v2/models/model/infer", wire)], [process.pid])
    finally:
        for region in Path("/dev/shm").glob(f"{memory}*"):
            region.unlink()


def _config(each: Prepared, tuning: Tuning) -> str:
    x, y = each.requests[0], each.answers[0]
    datatype = x.dtype.name.upper().replace("FLOAT", "FP")
    delay = f"max_queue_delay_microseconds: {(tuning.wait_ms or 0) * 1000}"
    return f"""
        backend: "python"
        max_batch_size: {(tuning.batch or 1) * each.items}
        input {{ name: "x" data_type: TYPE_{datatype} dims: {list(x.shape[1:])} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: {list(y.shape[1:])} }}
        instance_group {{ kind: KIND_CPU count: {tuning.processes} }}
        {f"dynamic_batching {{ {delay} }}" * tuning.batching}
    """
