"""How batches are fitted to recorded graphs. On a CPU, a replay is a call on the fixed tensors."""

from functools import partial

import numpy as np
import pytest

from batchline.core.config.runtime_options import TorchOptions
from batchline.core.data.signature import TensorSpec
from batchline.core.errors import InvalidConfig
from tests.support.inspected import loaded

pytestmark = pytest.mark.heavy


def graphs(forward, inputs, shapes, padding=None, compiled=None):
    """Return the graphs, and a list that gains the shape of each graph that is replayed."""
    from workers.runtimes.pytorch.cuda_graphs import Graphs
    from workers.runtimes.pytorch.device import Placement

    replayed = []

    def replay(fixed):
        replayed.append(tuple(next(iter(fixed.values())).shape))
        return (compiled or forward)(fixed)

    def record(fixed):
        (compiled or forward)(fixed)
        return partial(replay, fixed)

    placement = Placement("cpu", TorchOptions())
    return Graphs(forward, record, inputs, shapes, placement, padding), replayed


def test_texts_run_in_the_smallest_graph_that_holds_them_and_compile_nothing(tmp_path):
    import torch

    from tests.support.tiny_transformers import tiny_bert

    version = loaded(tiny_bert(tmp_path, "BertForTokenClassification"), {"translator": "raw"})
    forward, inputs = version.executor().runtime._forward, version.config.signature.inputs
    compiled = torch.compile(forward, fullgraph=True, backend="eager")
    with torch.inference_mode():
        run, replayed = graphs(forward, inputs, [(1, 8), (4, 8), (4, 16)], {}, compiled)
        for count, length in [(4, 16), (3, 9), (1, 8), (2, 3), (1, 1), (5, 3), (1, 17)]:
            ids = torch.randint(1, 50, (count, length))
            tensors = {spec.name: torch.ones_like(ids) for spec in inputs} | {"input_ids": ids}
            with torch.compiler.set_stance("fail_on_recompile"):
                got = run(tensors)["logits"]
            torch.testing.assert_close(got, forward(tensors)["logits"], atol=1e-4, rtol=1e-4)
    assert replayed == [(4, 16), (4, 16), (1, 8), (4, 8), (1, 8)]


def test_other_inputs_are_padded_only_with_rows():
    import torch

    def forward(tensors):
        return {"y": tensors["x"].mean(-1)}

    inputs = [TensorSpec("x", "FP32", (2, -1))]
    run, replayed = graphs(forward, inputs, [(1, 5), (4, 5)])
    for shape in [(3, 2, 5), (3, 2, 4), (1, 2, 5)]:
        x = torch.rand(shape)
        np.testing.assert_allclose(run({"x": x})["y"], x.mean(-1), 1e-6)
    assert replayed == [(4, 2, 5), (1, 2, 5)]
    with pytest.raises(InvalidConfig, match=r"\[4\] must be a number of items and 1 lengths"):
        graphs(forward, inputs, [(4,)])
