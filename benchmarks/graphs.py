"""The workloads' ONNX models: one FP32 input `x`, one output `y`, and seeded weights."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def save_mlp(path: Path, widths: Sequence[int]) -> None:
    """Dense layers with ReLU between them and softmax at the end."""
    random = np.random.default_rng(0)
    nodes, weights, source = [], [], "x"
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        # This scale keeps softmax from saturating, where a wrong input would give the same answer.
        matrix = random.normal(0, (2 / fan_in) ** 0.5, (fan_in, fan_out)).astype(np.float32)
        bias = random.normal(0, 0.1, fan_out).astype(np.float32)
        weights += [
            numpy_helper.from_array(matrix, f"w{layer}"),
            numpy_helper.from_array(bias, f"b{layer}"),
        ]
        nodes.append(helper.make_node("Gemm", [source, f"w{layer}", f"b{layer}"], [f"z{layer}"]))
        activation, source = ("Softmax", "y") if layer == len(widths) - 2 else ("Relu", f"a{layer}")
        nodes.append(helper.make_node(activation, [f"z{layer}"], [source]))
    save_graph(path, nodes, weights, [widths[0]], [widths[-1]])


def save_mean(path: Path, shape: Sequence[int]) -> None:
    """The mean of each item."""
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("ReduceMean", ["flat"], ["y"], axes=[1]),
    ]
    save_graph(path, nodes, [], shape, [1])


def save_graph(
    path: Path,
    nodes: Sequence[onnx.NodeProto],
    weights: Sequence[TensorProto],
    x_shape: Sequence[int],
    y_shape: Sequence[int],
) -> None:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["items", *x_shape])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["items", *y_shape])
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
