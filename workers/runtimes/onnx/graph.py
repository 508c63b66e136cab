"""Reads an ONNX file's graph, and rewrites the inputs and outputs that numpy cannot carry."""

from collections.abc import Iterator, Mapping, Set
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from batchline.core.errors import InvalidConfig

# These operators pass on the values of their first input.
_PASSING = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "ZipMap"})
_CLASS_LISTS = ("classlabels_strings", "classlabels_ints", "classlabels_int64s")


def read_model(file: Path) -> onnx.ModelProto:
    """Read a model. Refuse one with data outside its folder, or exported in training mode."""
    with file.open("rb") as stream:
        start = stream.read(64)
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise InvalidConfig(f"not an ONNX model: {_what_it_is(start)}", file.name)
    for location in external_files(model):
        _check_location(location, file)
    if operator := _training_operator(model.graph):
        raise InvalidConfig(
            f"its {operator} was exported in training mode, so its answers would vary from call to "
            "call; export it in evaluation mode, and register it again",
            file.name,
        )
    return model


def external_files(model: onnx.ModelProto) -> set[str]:
    """Return the files that hold a model's external data, relative to its folder."""
    return {
        entry.value
        for tensor in _tensors(model)
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }


def probability_outputs(graph: onnx.GraphProto) -> set[str]:
    """Return the outputs whose last step is a softmax or a sigmoid."""
    found, producers = set(), _producers(graph)
    for output in graph.output:
        node = _source(producers, output.name, _PASSING)
        transforms = {a.s for a in node.attribute if a.name == "post_transform"}
        if node.op_type in ("Softmax", "Sigmoid") or transforms & {b"SOFTMAX", b"LOGISTIC"}:
            found.add(output.name)
    return found


def output_classes(graph: onnx.GraphProto) -> dict[str, tuple[str | int, ...]]:
    """Return the classes behind each output of a classifier, be it a label or a row of scores."""
    found, producers, constants = {}, _producers(graph), _constants(graph)
    for output in graph.output:
        node = _source(producers, output.name, _PASSING - {"ZipMap"} | {"Normalizer"})
        lists = [(*a.strings, *a.ints) for a in node.attribute if a.name in _CLASS_LISTS]
        classes: list[Any] = [label for labels in lists for label in labels]
        # Where ONNX has no operator for a model, skl2onnx looks its label up in a list.
        looks_up = node.op_type == "ArrayFeatureExtractor" and node.input[0] in constants
        if looks_up and _source(producers, node.input[-1], _PASSING).op_type == "ArgMax":
            classes = numpy_helper.to_array(constants[node.input[0]]).ravel().tolist()
        found[output.name] = tuple(
            label.decode(errors="replace") if isinstance(label, bytes) else label
            for label in classes
        )
    return found


def unzip_maps(graph: onnx.GraphProto) -> bool:
    """Make each ZipMap output a tensor. Return whether there was one."""
    producers, changed = _producers(graph), False
    for output in graph.output:
        chain = [output.name]
        while (node := producers.pop(chain[-1], None)) and node.op_type == "Identity":
            chain.append(node.input[0])
        if node is None or node.op_type != "ZipMap":
            continue
        width, changed = sum(len(a.strings) + len(a.ints) for a in node.attribute), True
        node.CopyFrom(helper.make_node("Identity", list(node.input), list(node.output)))
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, width]))
        for stale in [info for info in graph.value_info if info.name in chain]:
            graph.value_info.remove(stale)
    return changed


def widen_bf16(graph: onnx.GraphProto) -> dict[str, str]:
    """Make BF16 inputs and outputs FP32, which holds them exactly. Return their new names.

    ONNX Runtime's `run` neither takes nor returns BF16 arrays.
    """
    weights = {tensor.name for tensor in graph.initializer}
    renamed = {}
    for edges, is_input in ((graph.input, True), (graph.output, False)):
        for edge in edges:
            if edge.type.tensor_type.elem_type != TensorProto.BFLOAT16 or edge.name in weights:
                continue
            narrow, wide = edge.name, f"{edge.name}:fp32"
            if is_input:
                graph.node.insert(0, _cast(wide, narrow, TensorProto.BFLOAT16))
            elif narrow not in renamed:
                graph.node.append(_cast(narrow, wide, TensorProto.FLOAT))
            edge.name = renamed[narrow] = wide
            edge.type.tensor_type.elem_type = TensorProto.FLOAT
    return renamed


def _training_operator(graph: onnx.GraphProto) -> str | None:
    """Return the first operator that is fixed in training mode, if any."""
    constants = _constants(graph)

    def is_set(name: str) -> bool:
        return name in constants and bool(numpy_helper.to_array(constants[name]).any())

    for node in graph.node:
        if node.op_type == "Dropout" and len(node.input) == 3:
            _, rate, training = node.input
            if is_set(training) and (not rate or is_set(rate)):
                return "Dropout"
        # One that has learnt no variance, which starts as 1, uses the batch's in either mode.
        elif node.op_type == "BatchNormalization" and len(node.input) == 5:
            trains = any(a.name == "training_mode" and a.i for a in node.attribute)
            variance = constants.get(node.input[4]) if trains else None
            if variance and (numpy_helper.to_array(variance) != 1).any():
                return "BatchNormalization"
    return None


def _producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _constants(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """Return the constant tensors whose values are in the model's own file."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            values = [a.t for a in node.attribute if a.name == "value"]
            tensors.update(zip(node.output, values, strict=False))
    return {name: t for name, t in tensors.items() if t.data_location != TensorProto.EXTERNAL}


def _source(
    producers: Mapping[str, onnx.NodeProto], name: str, passing: Set[str]
) -> onnx.NodeProto:
    """Return the last node before a tensor that is not `passing`, or else an empty node."""
    # Bounded, because a damaged graph may hold a cycle.
    for _ in producers:
        if (node := producers.get(name)) is None:
            break
        if node.op_type not in passing or not node.input:
            return node
        name = node.input[0]
    return onnx.NodeProto()


def _cast(source: str, target: str, element_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=element_type)


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Yield every tensor at any depth, such as in attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


def _check_location(location: str, file: Path) -> None:
    # Checked as text, so that nothing outside is touched. Windows paths know both separators.
    written = PureWindowsPath(location)
    if written.anchor or ".." in written.parts:
        problem = f"its external data {location!r} lies outside the model's folder"
        raise InvalidConfig(problem, file.name)
    if not (file.parent / location).is_file():
        problem = f"its external data {location!r} is missing; register both files, or their folder"
        raise InvalidConfig(problem, file.name)


def _what_it_is(start: bytes) -> str:
    for prefix, what in (
        (b"\x80", "it looks like a pickle, which was not loaded"),
        (b"PK\x03\x04", "it looks like a zip archive or a PyTorch file"),
        (b"version https://git-lfs", "it is a Git LFS pointer; run git lfs pull"),
    ):
        if start.startswith(prefix):
            return what
    problem = "it is damaged, cut short or in another format" if start else "it is empty"
    return f"{problem}; export or copy it again"
