"""Finds the operation that makes a SavedModel's output, through the functions that it calls."""

from typing import Any

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# These operations pass on the values of their first input.
_PASSING = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims")


def last_operation(graph: Any, tensor: str) -> str:
    """Return the operation that computes a tensor of a GraphDef, or "" if it is an argument."""
    functions = {function.signature.name: function for function in graph.library.function}
    nodes = _by_name(graph.node)
    # A tensor is written `node`, `node:1` or, inside a function, `node:output:1`.
    while node := nodes.pop(tensor.partition(":")[0], None):
        if node.op in _PASSING:
            tensor = node.input[0]
        elif node.op in _CALLS and (function := functions.pop(node.attr["f"].func.name, None)):
            position = int(tensor.rpartition(":")[2]) if ":" in tensor else 0
            tensor = function.ret[function.signature.output_arg[position].name]
            nodes = _by_name(function.node_def)
        else:
            return str(node.op)
    return ""


def _by_name(nodes: Any) -> dict[str, Any]:
    return {node.name: node for node in nodes}
