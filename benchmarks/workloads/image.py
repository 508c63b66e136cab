"""The cost of moving 600 kB: one large item for a model that takes almost no time."""

import numpy as np

from benchmarks.graphs import save_mean
from benchmarks.workloads import Workload

workload = Workload(
    save_model=lambda path: save_mean(path, (3, 224, 224)),
    # Each image has a brightness of its own, or all would have the same mean.
    request=lambda random: random.random((1, 3, 224, 224), np.float32) * random.random(),
    connections=(8,),
    batches=(4,),
    binary=True,
)
