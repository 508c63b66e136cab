"""Quantizes an ONNX graph to INT8, with ONNX Runtime's quantizer.

Weights get a scale for each column, and 7 bits: without VNNI, an x86 processor adds two products in
16 bits, which 8-bit weights overflow. The graph therefore suits every processor of a pool.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

from batchline.core.data.tensors import Array, Tensors
from workers.optimization.interface import Unfit
from workers.runtimes.onnx.runtime import onnxruntime

# A narrower matrix, such as a classifier's last, saves no time and costs the most precision.
_MIN_WIDTH = 16
# How much of an input's unevenness moves into the weights, and which channels count as ordinary.
_MOVED_SHARE, _ORDINARY_QUANTILE = 0.7, 0.9
# A peak is rounded to such a step, or the version's files would give away a real row's value.
_STEPS_TO_DOUBLE = 2


def save(model: onnx.ModelProto, file: Path) -> None:
    """Save a model with its weights in a second file, which sessions map and so share."""
    onnx.save(model, file, save_as_external_data=True, location=f"{file.name}.data")


def is_convolutional(model: onnx.ModelProto) -> bool:
    """Return whether convolutions outnumber matrix products."""
    counts = Counter(node.op_type for node in model.graph.node)
    return counts["Conv"] > counts["MatMul"] + counts["Gemm"]


def quantize_products(model: onnx.ModelProto, items: Sequence[Tensors], file: Path) -> None:
    """Write the model with its matrix products in INT8. Their inputs are scaled in each call."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.onnx_model import ONNXModel

    graph = model.graph
    ONNXModel(model).replace_gemm_with_matmul()
    weights = {
        tensor.name: tensor
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
        and len(tensor.dims) == 2
        and min(tensor.dims) >= _MIN_WIDTH
    }
    products = [n for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    if not products:
        raise Unfit(
            "it multiplies by no large matrix of FP32 weights, which is what INT8 speeds up"
        )
    for number, node in enumerate(products):
        node.name = f"int8_product_{number}"
    names = [node.name for node in products]
    _smooth(model, products, weights, items)
    quantize_dynamic(
        model,
        file,
        op_types_to_quantize=["MatMul"],
        nodes_to_quantize=names,
        per_channel=True,
        reduce_range=True,
        use_external_data_format=True,
    )


def quantize_convolutions(model: onnx.ModelProto, items: Sequence[Tensors], file: Path) -> None:
    """Write the model with its convolutions in INT8, which are quick only with fixed scales."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    unread = iter(items)

    class Reader(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Tensors | None:
            return next(unread, None)

    quantize_static(
        model,
        file,
        Reader(),
        op_types_to_quantize=["Conv", "Relu", "Clip", "Add", "MaxPool"],
        activation_type=QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
        use_external_data_format=True,
    )


def keep_nans(file: Path, spoiled: Mapping[str, Sequence[str]]) -> None:
    """Make a NaN in an input spoil these outputs. INT8 has no NaN, and would give numbers."""
    model = onnx.load(file, load_external_data=False)
    nodes = model.graph.node
    for name, outputs in spoiled.items():
        zeros, total = f"{name}:zeros", f"{name}:zero_or_nan"
        nodes.append(helper.make_node("Sub", [name, name], [zeros]))
        nodes.append(helper.make_node("ReduceSum", [zeros], [total], keepdims=0))
        for output in outputs:
            before = f"{output}:before_{name}"
            for edges in (side for node in nodes for side in (node.input, node.output)):
                edges[:] = [before if each == output else each for each in edges]
            nodes.append(helper.make_node("Add", [before, total], [output]))
    onnx.save(model, file)


def _smooth(
    model: onnx.ModelProto,
    products: Sequence[onnx.NodeProto],
    weights: dict[str, onnx.TensorProto],
    items: Sequence[Tensors],
) -> None:
    """Shrink the largest channels of each product's input, and enlarge its weights to match.

    A transformer has a few channels that are far larger than the rest, whatever the text, and one
    scale for all would leave the rest few steps. The method is SmoothQuant (Xiao et al., 2023).
    """
    graph = model.graph
    uses = Counter(name for node in graph.node for name in node.input)
    readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in products:
        if uses[node.input[1]] == 1:
            readers[node.input[0]].append(node)
    scalings = {}
    for name, peaks in _channel_peaks(model, list(readers), items).items():
        matrices = {n.input[1]: numpy_helper.to_array(weights[n.input[1]]) for n in readers[name]}
        heights = np.abs(np.hstack(list(matrices.values()))).max(1)
        # A channel that these few items left small may be large for the next.
        peaks = np.maximum(peaks, np.quantile(peaks, _ORDINARY_QUANTILE))
        heights = np.maximum(heights, heights.max() / 100)
        if not (peaks.all() and heights.all()):
            continue
        peaks = 2 ** (np.round(np.log2(peaks) * _STEPS_TO_DOUBLE) / _STEPS_TO_DOUBLE)
        factors = (peaks**_MOVED_SHARE / heights ** (1 - _MOVED_SHARE)).astype(np.float32)
        for key, matrix in matrices.items():
            weights[key].CopyFrom(numpy_helper.from_array(matrix * factors[:, None], key))
        shrink, smooth = f"{name}:shrink", f"{name}:smooth"
        graph.initializer.append(numpy_helper.from_array(1 / factors, shrink))
        scalings[readers[name][0].name] = helper.make_node("Mul", [name, shrink], [smooth])
        for node in readers[name]:
            node.input[0] = smooth
    for position in reversed(range(len(graph.node))):
        if scaling := scalings.get(graph.node[position].name):
            graph.node.insert(position, scaling)


def _channel_peaks(
    model: onnx.ModelProto, names: list[str], items: Sequence[Tensors]
) -> dict[str, Array]:
    """Run the items, and return the largest finite magnitude in each channel of these tensors."""
    if not names:
        return {}
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    del watched.graph.output[:]
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    peaks: dict[str, Array] = {}
    with TemporaryDirectory() as folder:
        save(watched, file := Path(folder, "watched.onnx"))
        session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
        for item in items:
            for name, values in zip(names, session.run(names, item), strict=True):
                rows = np.abs(values).reshape(-1, values.shape[-1])
                peak = rows.max(0, initial=0, where=np.isfinite(rows))
                peaks[name] = np.maximum(peaks.get(name, peak), peak)
    return peaks
