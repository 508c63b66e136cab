"""A real image model: ResNet-50 with its published weights, from pixels to 1,000 logits."""

from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import NodeProto, helper, numpy_helper
from safetensors.numpy import load_file

from benchmarks.graphs import save_graph
from benchmarks.workloads import Workload

_DEPTHS = (3, 4, 6, 3)
_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def _save(path: Path) -> None:
    """No ONNX file is published with the weights, and writing the graph spares installing torch."""
    weights = load_file(hf_hub_download("microsoft/resnet-50", "model.safetensors"))
    nodes: list[NodeProto] = []

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"t{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def convolve(source: str, layer: str, stride: int = 1) -> str:
        kernel = f"{layer}.convolution.weight"
        pad = weights[kernel].shape[-1] // 2
        source = add("Conv", source, kernel, strides=[stride] * 2, pads=[pad] * 4)
        statistics = (f"{layer}.normalization.{name}" for name in _STATISTICS)
        return add("BatchNormalization", source, *statistics)

    x = add("Relu", convolve("x", "resnet.embedder.embedder", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(_DEPTHS):
        for index in range(depth):
            block = f"resnet.encoder.stages.{stage}.layers.{index}"
            stride = 2 if stage and not index else 1
            side = x if index else convolve(x, f"{block}.shortcut", stride)
            x = add("Relu", convolve(x, f"{block}.layer.0"))
            x = add("Relu", convolve(x, f"{block}.layer.1", stride))
            x = add("Relu", add("Add", convolve(x, f"{block}.layer.2"), side))
    head = [add("Flatten", add("GlobalAveragePool", x)), "classifier.1.weight", "classifier.1.bias"]
    nodes.append(helper.make_node("Gemm", head, ["y"], transB=1))
    used = {name for node in nodes for name in node.input}
    tensors = [numpy_helper.from_array(w, name) for name, w in weights.items() if name in used]
    save_graph(path, nodes, tensors, (3, 224, 224), [1000])


workload = Workload(
    save_model=_save,
    request=lambda random: random.standard_normal((1, 3, 224, 224), np.float32),
    connections=(32,),
    batches=(8,),
    binary=True,
    heavy=True,
    threads=None,
)
