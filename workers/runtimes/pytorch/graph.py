"""Reads from a PyTorch program's graph its mode, and which outputs are probabilities."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

_PROBABILITIES = frozenset({"softmax", "_softmax", "sigmoid", "sigmoid_"})
# These operators pass on the values of their first argument.
_PASSING = frozenset({"view", "reshape", "flatten", "squeeze", "unsqueeze", "to", "_to_copy"})

# An operator's name, and its arguments by name.
Call = tuple[str, Mapping[str, Any]]


def training_operator(module: Any) -> str | None:
    """Return the first operator that was recorded in training mode, which `eval` cannot undo."""
    scripted = isinstance(module, torch.jit.ScriptModule)
    for name, arguments in _scripted_calls(module) if scripted else _exported_calls(module):
        if _trains(arguments):
            return name
    return None


def exported_probabilities(node: Any) -> bool:
    """Return whether this node of an exported program is the result of a softmax or a sigmoid."""
    while (name := _operator(node)) in _PASSING:
        node = node.args[0]
    return name in _PROBABILITIES


def scripted_probabilities(module: Any) -> bool:
    """Return whether a TorchScript module returns just the result of a softmax or a sigmoid."""
    graph = module.inlined_graph
    node = next(graph.outputs()).node()
    while (name := node.kind().removeprefix("aten::")) in _PASSING:
        node = node.inputsAt(0).node()
    return name in _PROBABILITIES


def _trains(arguments: Mapping[str, Any]) -> bool:
    # Attention has no flag: in evaluation mode its callers pass a rate of 0.
    if isinstance(rate := arguments.get("dropout_p"), float):
        return rate > 0
    if not any(arguments.get(flag) is True for flag in ("train", "training", "use_input_stats")):
        return False
    # A normalisation that keeps no statistics uses the batch's in either mode.
    if "eps" in arguments:
        return arguments.get("running_mean") is not None
    return bool(arguments.get("p", arguments.get("dropout", 1)) != 0)


def _exported_calls(module: Any) -> Iterator[Call]:
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if name := _operator(node):
            names = [argument.name for argument in node.target._schema.arguments]
            yield name, dict(zip(names, node.args, strict=False)) | node.kwargs


def _scripted_calls(module: Any) -> Iterator[Call]:
    # Branches are left out: `if self.training` is decided at each call.
    graph = module.inlined_graph
    for node in graph.nodes():
        if node.kind().startswith("aten::") and node.schema() != "(no schema)":
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            values = [
                v.toIValue() if v.node().kind() == "prim::Constant" else v for v in node.inputs()
            ]
            yield node.kind().removeprefix("aten::"), dict(zip(names, values, strict=False))


def _operator(node: Any) -> str:
    schema = getattr(getattr(node, "target", None), "_schema", None)
    return schema.name.removeprefix("aten::") if schema else ""
