"""ONNX Runtime's CUDA provider, against the same graphs on the CPU."""

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.support.models import write_files
from tests.workers.optimization.converters.encoders.converted import (
    Converting,
    answers,
    assert_alike,
)
from workers.lifecycle.loading import load_version
from workers.runtimes.onnx.runtime import onnxruntime

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.heavy,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
        reason="needs onnxruntime-gpu",
    ),
]


def save(folder, graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return write_files(folder, {"model.onnx": model.SerializeToString()})


def test_graph_gives_the_product_of_numpy(gpu_stack, tmp_path):
    rows, weights = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)
    graph = "g (float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }"
    gpu_stack.register("product", save(tmp_path, graph, w=weights))
    results = gpu_stack.predict("product", *({"x": row} for row in rows.tolist())).json()["results"]
    # The CUDA provider multiplies FP32 in 19 bits. The products' deviation is 16.
    np.testing.assert_allclose([r["outputs"]["y"] for r in results], rows @ weights, atol=0.1)


def test_lack_of_memory_halves_the_batch(gpu_stack, device, tmp_path):
    import torch

    # A twelfth of the GPU for each item, along two axes so that neither passes 32 bits.
    width = torch.cuda.get_device_properties(device).total_memory // 12 // 4 // 2**16
    graph = """g (float[N, 1, 1] x) => (float[N] y) {
        wide = Expand(x, shape)
        part = Slice(wide, starts, ends, axes)
        y = Squeeze(part, axes)
    }"""
    numbers = {"shape": [1, 2**16, width], "starts": [0, 0], "ends": [1, 1], "axes": [1, 2]}
    folder = save(tmp_path, graph, **{name: np.array(each) for name, each in numbers.items()})
    gpu_stack.register("wide", folder)
    results = gpu_stack.predict("wide", *({"x": [[n]]} for n in range(32))).json()["results"]
    assert [result.get("outputs", result) for result in results] == [{"y": n} for n in range(32)]
    assert "ran out of memory" in gpu_stack.worker.log


@pytest.mark.parametrize(("name", "tolerance"), [("onnx", 1e-2), ("onnx-fp16", 5e-2)])
def test_exported_encoder_answers_as_the_cpu(device, tmp_path, name, tolerance):
    from tests.support.tiny_transformers import TEXTS, tiny_bert

    rows = [{"text": text} for text in TEXTS]
    folder = tiny_bert(tmp_path / "model")
    converting = Converting(folder, rows, tmp_path, device=device, runs_on=device)
    made = converting.write(name)
    got = answers(load_version(made.version, made.folder, device), rows)
    assert_alike(answers(converting.executor, rows), got, tolerance)
