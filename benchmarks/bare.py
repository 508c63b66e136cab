"""The limit: ONNX Runtime in a loop, on batches that are ready, with no server around it."""

import time
from functools import partial

import numpy as np
import onnxruntime

from batchline.core.system.machine import usable_cores
from benchmarks.rounds import Cell, Result, Round
from benchmarks.tunings import Tuning
from benchmarks.wires import Array
from benchmarks.workloads import Prepared

ROW, TITLE = "bare", "A bare ONNX Runtime loop"


def cells(each: Prepared, connections: int) -> list[Cell]:
    """One for each way worth trying, with batches up to all that the connections could send."""
    threads, most = each.workload.threads or usable_cores(), min(connections, len(each.requests))
    # Threads that spin are faster with the cores to themselves, and far slower without.
    sessions = [_session(each, threads, spin) for spin in (("0", "1") if threads > 1 else ("0",))]
    sizes = sorted({1, min(8, most), most}) if each.workload.heavy else [most]
    return [
        Cell(
            Result(ROW, each.name, connections, Tuning(size)),
            partial(_loop, session, np.concatenate(each.requests[:size])),
        )
        for session in sessions
        for size in sizes
    ]


def _session(each: Prepared, threads: int, spin: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", spin)
    # Or they would spin on into a server's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(each.model, options, ["CPUExecutionProvider"])


def _loop(session: onnxruntime.InferenceSession, x: Array, seconds: float) -> Round:
    cpu, moments = time.process_time(), [time.perf_counter()]
    while moments[-1] - moments[0] < seconds:
        session.run(["y"], {"x": x})
        moments.append(time.perf_counter())
    cpu, calls = time.process_time() - cpu, np.diff(moments)
    done = len(calls) * len(x)
    p50, p99 = (np.percentile(calls, [50, 99]) * 1000).tolist()
    return Round(done / (moments[-1] - moments[0]), p50, p99, cpu / done * 1e6)
