"""Tiny real models for tests. Each builder writes into `folder` and returns what to register."""

from pathlib import Path
from textwrap import dedent, indent

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from batchline.core.data.tensors import DTYPES

WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3) / 4
BIAS = np.array([1, 0, -1], np.float32)


def tensor(name, datatype="FP32", shape=(), **more):
    """An entry of a config's signature."""
    return {"name": name, "datatype": datatype, "shape": list(shape), **more}


def config(datatype="FP32", shape=(), **more):
    """A config whose input x and output y have one datatype and shape."""
    inputs, outputs = [tensor("x", datatype, shape)], [tensor("y", datatype, shape)]
    return {"signature": {"inputs": inputs, "outputs": outputs}, **more}


def edge(name, datatype="FP32", shape=("batch",)):
    """An input or output of an ONNX graph. The shape is whole; None is an unknown rank."""
    own = {"STRING": TensorProto.STRING, "BYTES": TensorProto.STRING, "BF16": TensorProto.BFLOAT16}
    element = own.get(datatype) or helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
    return helper.make_tensor_value_info(name, element, shape)


def onnx_graph(nodes, inputs, outputs, weights=None, **more):
    """An ONNX model in memory; `weights` maps names to arrays."""
    initializers = [numpy_helper.from_array(np.asarray(a), n) for n, a in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    more.setdefault("opset_imports", [helper.make_opsetid("", 19)])
    return helper.make_model(graph, ir_version=9, **more)


def save_onnx(folder, model, name="model.onnx", **options):
    Path(folder).mkdir(parents=True, exist_ok=True)
    onnx.save(model, Path(folder) / name, **options)
    return Path(folder) / name


def linear(x):
    """What `linear_onnx` computes."""
    return np.asarray(x, np.float32) @ WEIGHTS + BIAS


def linear_onnx(folder, batch="batch", name="model.onnx", **options):
    """x FP32 [4] to y FP32 [3]. `batch=1` fixes the batch size."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["p"]),
        helper.make_node("Add", ["p", "b"], ["y"]),
    ]
    inputs, outputs = [edge("x", shape=[batch, 4])], [edge("y", shape=[batch, 3])]
    model = onnx_graph(nodes, inputs, outputs, {"w": WEIGHTS, "b": BIAS})
    return save_onnx(folder, model, name, **options)


def scale_onnx(folder, factor=2.0, shape=(), name="model.onnx"):
    """y = factor * x in FP32. `shape` is one item's; -1 is any length."""
    whole = _whole(shape)
    nodes = [helper.make_node("Mul", ["x", "factor"], ["y"])]
    weights = {"factor": np.float32(factor)}
    model = onnx_graph(nodes, [edge("x", shape=whole)], [edge("y", shape=whole)], weights)
    return save_onnx(folder, model, name)


def echo_onnx(folder, datatypes=("FP32",), shape=(), name="model.onnx"):
    """y = x. With several datatypes, the input `int64` comes back as `int64_out`, and so on."""
    names = [(d.lower(), f"{d.lower()}_out") for d in datatypes] if datatypes[1:] else [("x", "y")]
    nodes = [helper.make_node("Identity", [x], [y]) for x, y in names]
    inputs, outputs = (
        [edge(pair[side], d, _whole(shape)) for pair, d in zip(names, datatypes, strict=True)]
        for side in (0, 1)
    )
    return save_onnx(folder, onnx_graph(nodes, inputs, outputs), name)


def python_model(folder, predict='return {"y": inputs["x"]}', load="pass", parameters=False):
    """A python version from the bodies of its two methods; register it with trust and a config.

    They can use np, os, time and batchline, and `predict` can use x, which is inputs["x"].
    """
    source = (
        "import os\nimport time\n\nimport numpy as np\n\nimport batchline\n\n\n"
        "class Model(batchline.Runtime):\n"
        f"    def load(self, path, device):\n{_body(load)}\n\n"
        f"    def predict(self, inputs{', parameters' if parameters else ''}):\n"
        f'        x = inputs.get("x")\n{_body(predict)}\n'
    )
    return write_files(folder, {"model.py": source})


def write_files(folder, files):
    """`files` maps relative names to text, which is dedented, or to bytes."""
    for name, content in files.items():
        file = Path(folder) / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
    return Path(folder)


def _whole(shape):
    return ["batch", *(f"axis{i}" if length == -1 else length for i, length in enumerate(shape))]


def _body(code):
    return indent(dedent(code).strip("\n"), " " * 8)
