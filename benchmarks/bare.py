"""The limit: ONNX Runtime in a loop, on batches that are ready, with no server around it."""

import time
from functools import partial

import numpy as np
import onnxruntime

from benchmarks.rounds import Cell, Result, Round
from benchmarks.tunings import Tuning
from benchmarks.wires import Array
from benchmarks.workloads import Prepared
from workers.runtimes.base import usable_cores

ROW, TITLE = "bare", "A bare ONNX Runtime loop"


def cells(each: Prepared, connections: int) -> list[Cell]:
    """One for each batch size worth trying, up to all that the connections could send."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = each.workload.threads or usable_cores()
    # Its threads spin, which is fastest with the cores to itself, but not on into a server's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(each.model, options, ["CPUExecutionProvider"])
    most = min(connections, len(each.requests))
    sizes = (1, 4, 16, most) if each.workload.heavy else (most,)
    return [
        Cell(
            Result(ROW, each.name, connections, Tuning(size)),
            partial(_loop, session, np.concatenate(each.requests[:size])),
        )
        for size in sorted({min(size, most) for size in sizes})
    ]


def _loop(session: onnxruntime.InferenceSession, x: Array, seconds: float) -> Round:
    cpu, moments = time.process_time(), [time.perf_counter()]
    while moments[-1] - moments[0] < seconds:
        session.run(["y"], {"x": x})
        moments.append(time.perf_counter())
    cpu, calls = time.process_time() - cpu, np.diff(moments)
    done = len(calls) * len(x)
    p50, p99 = (np.percentile(calls, [50, 99]) * 1000).tolist()
    return Round(done / (moments[-1] - moments[0]), p50, p99, cpu / done * 1e6)
