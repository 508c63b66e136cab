"""Batching across callers: one item for a model that is far cheaper by the batch."""

import numpy as np

from benchmarks.graphs import save_mlp
from benchmarks.workloads import Workload

workload = Workload(
    save_model=lambda path: save_mlp(path, (256, 2048, 2048, 16)),
    request=lambda random: random.random((1, 256), np.float32),
    connections=(64,),
    batches=(32, 64),
    heavy=True,
)
