"""The cost of an item: 64 in a request, for a model that takes almost no time."""

import numpy as np

from benchmarks.graphs import save_mlp
from benchmarks.workloads import Workload

workload = Workload(
    save_model=lambda path: save_mlp(path, (4, 16, 3)),
    request=lambda random: random.random((64, 4), np.float32),
    connections=(16,),
    batches=(8,),
)
