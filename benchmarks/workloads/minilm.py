"""A real text model: all-MiniLM-L6-v2, from the ids of 32 tokens to their mean vector."""

from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper

from benchmarks.workloads import Workload

_TOKENS, _WIDTH, _VOCABULARY = 32, 384, 30_522


def _save(path: Path) -> None:
    """The published graph, with its mask, token types and pooling made part of it."""
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    graph = model.graph

    def filled(name: str, value: int) -> onnx.NodeProto:
        tensor = helper.make_tensor("value", TensorProto.INT64, [1], [value])
        return helper.make_node("ConstantOfShape", ["x_shape"], [name], value=tensor)

    for node in (
        filled("token_type_ids", 0),
        filled("attention_mask", 1),
        helper.make_node("Shape", ["x"], ["x_shape"]),
        helper.make_node("Identity", ["x"], ["input_ids"]),
    ):
        graph.node.insert(0, node)
    graph.node.append(
        helper.make_node("ReduceMean", ["last_hidden_state"], ["y"], axes=[1], keepdims=0)
    )
    del graph.input[:], graph.output[:]
    graph.input.append(helper.make_tensor_value_info("x", TensorProto.INT64, ["items", _TOKENS]))
    graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["items", _WIDTH]))
    onnx.save(model, path)


workload = Workload(
    save_model=_save,
    request=lambda random: random.integers(0, _VOCABULARY, (1, _TOKENS)),
    connections=(32,),
    batches=(16,),
    heavy=True,
    threads=None,
)
