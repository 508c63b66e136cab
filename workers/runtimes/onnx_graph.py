"""Read an ONNX file without its external data, and give it edges that numpy can carry."""

from collections.abc import Iterator, Set
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper

from batchline.core.errors import InvalidConfig

# These operators pass on the values of their first input.
_PASSING = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "ZipMap"})


def read_model(file: Path) -> onnx.ModelProto:
    """The model, once it is known to keep all its data inside its own folder."""
    with file.open("rb") as stream:
        start = stream.read(64)
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise InvalidConfig(f"not an ONNX model: {_what_it_is(start)}", file.name)
    for location in {
        entry.value
        for tensor in _tensors(model)
        if tensor.data_location == TensorProto.EXTERNAL
        for entry in tensor.external_data
        if entry.key == "location"
    }:
        _check_location(location, file)
    return model


def probability_outputs(graph: onnx.GraphProto) -> set[str]:
    """The outputs whose last step is a softmax or a sigmoid."""
    found = set()
    for output, (node, _) in _sources(graph, _PASSING).items():
        transforms = {a.s for a in node.attribute if a.name == "post_transform"}
        if node.op_type in ("Softmax", "Sigmoid") or transforms & {b"SOFTMAX", b"LOGISTIC"}:
            found.add(output)
    return found


def _sources(graph: onnx.GraphProto, passing: Set[str]) -> dict[str, tuple[onnx.NodeProto, str]]:
    """For each output, the last node before it that is not `passing`, and that node's output."""
    producers = {name: node for node in graph.node for name in node.output}
    sources = {}
    for output in graph.output:
        name = output.name
        # Bounded, because a damaged graph may hold a cycle.
        for _ in producers:
            if (node := producers.get(name)) is None:
                break
            if node.op_type not in passing or not node.input:
                sources[output.name] = node, name
                break
            name = node.input[0]
    return sources


def unzip_maps(graph: onnx.GraphProto) -> dict[str, list[str]]:
    """Make each ZipMap output a tensor. Returns the classes that its columns stand for."""
    producers = {name: node for node in graph.node for name in node.output}
    classes = {}
    for output in graph.output:
        chain = [output.name]
        while (node := producers.pop(chain[-1], None)) and node.op_type == "Identity":
            chain.append(node.input[0])
        if node is None or node.op_type != "ZipMap":
            continue
        labels = [label for a in node.attribute for label in (*a.strings, *a.ints)]
        classes[output.name] = [
            label.decode(errors="replace") if isinstance(label, bytes) else str(label)
            for label in labels
        ]
        node.CopyFrom(helper.make_node("Identity", list(node.input), list(node.output)))
        output.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(labels)]))
        for stale in [info for info in graph.value_info if info.name in chain]:
            graph.value_info.remove(stale)
    return classes


def widen_bf16(graph: onnx.GraphProto) -> dict[str, str]:
    """Make BF16 inputs and outputs FP32, which holds them exactly. Returns their new names.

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


def _cast(source: str, target: str, element_type: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=element_type)


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Every tensor at any depth: initializers, attributes, subgraphs, functions, sparse parts."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


def _check_location(location: str, file: Path) -> None:
    # Judged as text, so that nothing outside is touched. Windows paths know both separators.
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
