"""The cost of moving 600 kB: one large item for a model that takes almost no time."""

import numpy as np

from benchmarks.graphs import save_mean
from benchmarks.workloads import Workload

workload = Workload(
    save_model=lambda path: save_mean(path, (3, 224, 224)),
    inputs=lambda random: {"x": random.random((1, 3, 224, 224), np.float32)},
    connections=(8,),
    binary=True,
)
