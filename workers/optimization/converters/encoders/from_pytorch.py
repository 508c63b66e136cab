"""Converts a version of the `pytorch` runtime: a torch.export program, or TorchScript."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from workers.optimization.converters.encoders.probing import probes
from workers.optimization.converters.encoders.torch_candidates import (
    torch_candidates,
    usual_lengths,
)
from workers.optimization.interface import Candidate, Original, Unfit
from workers.runtimes.pytorch.runtime import PytorchRuntime

__all__ = ["candidates", "probes"]

_NO_LIMIT = 2**31 - 1


def candidates(original: Original) -> Iterator[Candidate]:
    runtime = cast(PytorchRuntime, original.executor.runtime)
    lengths = _not_compiled if runtime.scripted else partial(usual_lengths, original)
    return torch_candidates(original, partial(_export, original, runtime), {runtime.model}, lengths)


def _not_compiled() -> NoReturn:
    raise Unfit("torch.compile does not take TorchScript; save the model with torch.export")


def _export(original: Original, runtime: PytorchRuntime, file: Path) -> None:
    source, batch = original.folder / runtime.model, original.batches[0]
    outputs = list(runtime.predict({name: array.copy() for name, array in batch.items()}))
    limits = {}
    if runtime.scripted:
        _export_script(original, torch.jit.load(source, map_location="cpu"), outputs, file)
    else:
        from torch.export.passes import move_to_device_pass

        with source.open("rb") as stream:
            program = move_to_device_pass(torch.export.load(stream), "cpu")
        limits = _longest_axes(program)
        exported: Any = torch.onnx.export(
            program, (), output_names=outputs, dynamo=True, verbose=False
        )
        exported.save(file, external_data=True)
    model = onnx.load(file, load_external_data=False)
    _refuse_negative_indexes(model.graph)
    _refuse_longer_axes(model.graph, limits)
    onnx.save(model, file)


def _export_script(original: Original, module: Any, outputs: list[str], file: Path) -> None:
    """Export TorchScript, which only PyTorch's older exporter reads."""
    version, batch = original.version, original.batches[0]
    if any(spec.optional and spec.default is None for spec in version.config.signature.inputs):
        raise Unfit("it has an input that callers may leave out, and an ONNX graph needs them all")
    arguments = module.forward.schema.arguments[1:]
    names = [argument.name for argument in arguments if argument.name in batch]
    example = tuple(
        torch.from_numpy(np.ones_like(batch[a.name])) if a.name in batch else a.default_value
        for a in arguments[: [a.name for a in arguments].index(names[-1]) + 1]
    )
    signature, first = version.config.signature, () if version.whole_tensors else (-1,)
    axes = {
        spec.model_name: [at for at, size in enumerate((*first, *spec.model_shape)) if size == -1]
        for spec in (*signature.inputs, *signature.outputs)
    }
    # Before 2.5 there is no other exporter, and no such argument.
    older: dict[str, Any] = {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(
        module.eval(),
        example,
        str(file),
        input_names=names,
        output_names=outputs,
        dynamic_axes=axes,
        **older,
    )


def _longest_axes(program: Any) -> dict[str, list[int]]:
    """Return the most that each axis may hold, for the inputs that were exported with a `max`."""

    def longest(axis: Any) -> int:
        allowed = None if isinstance(axis, int) else program.range_constraints.get(axis.node.expr)
        return (
            int(allowed.upper) if allowed is not None and allowed.upper < _NO_LIMIT else _NO_LIMIT
        )

    taken = program.graph_signature.user_inputs
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.name in taken}
    found = {n: [*map(longest, v.shape)] for n, v in values.items() if torch.is_tensor(v)}
    # `batching.max_items` holds the first axis's limit.
    return {
        name: axes for name, axes in found.items() if min(axes[1:], default=_NO_LIMIT) < _NO_LIMIT
    }


def _refuse_longer_axes(graph: onnx.GraphProto, limits: dict[str, list[int]]) -> None:
    """Make an input fail past its limits, as the program does. The export may not hold there."""
    for name, axes in limits.items():
        limit, shape, cut, checked = (f"{name}:{p}" for p in ("limit", "shape", "cut", "checked"))
        for node in graph.node:
            node.input[:] = [checked if each == name else each for each in node.input]
        graph.initializer.append(numpy_helper.from_array(np.array(axes, np.int64), limit))
        graph.node.insert(0, helper.make_node("Shape", [name], [shape]))
        graph.node.insert(1, helper.make_node("Min", [shape, limit], [cut]))
        graph.node.insert(
            2, helper.make_node("Reshape", [name, cut], [checked], f"{name} is too long")
        )


def _refuse_negative_indexes(graph: onnx.GraphProto) -> None:
    """Make a negative id fail, as an Embedding does. ONNX would count it from the table's end."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    tables = {tensor.name for tensor in graph.initializer if len(tensor.dims) == 2}
    for at in reversed(range(len(graph.node))):
        node = graph.node[at]
        if node.op_type != "Gather" or node.input[0] not in tables or node.input[1] in constants:
            continue
        parts = ("zero", "outside", "wide", "negative", "checked")
        zero, outside, wide, negative, checked = (f"{node.output[0]}:{part}" for part in parts)
        for name, value in ((zero, 0), (outside, -_NO_LIMIT)):
            graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
        ids, node.input[1] = node.input[1], checked
        graph.node.insert(at, helper.make_node("Where", [negative, outside, wide], [checked]))
        graph.node.insert(at, helper.make_node("Less", [wide, zero], [negative]))
        graph.node.insert(at, helper.make_node("Cast", [ids], [wide], to=onnx.TensorProto.INT64))
