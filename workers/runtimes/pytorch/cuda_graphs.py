"""Runs a model compiled by `torch.compile`, as CUDA graphs that are recorded when it loads.

A live call only replays a graph, or else runs the uncompiled model, so it never waits for the
compiler. That is why this does not use `mode="reduce-overhead"`, which records on first sight.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import DTYPES
from batchline.core.errors import InvalidConfig
from workers.runtimes.base import BuiltIn
from workers.runtimes.pytorch.device import Placement

# Takes a batch's tensors by name, and returns its outputs by name.
Forward = Callable[[dict[str, Any]], dict[str, Any]]
# Takes the tensors that a graph will read. Returns what runs it and gives its outputs.
Recorder = Callable[[dict[str, Any]], Callable[[], dict[str, Any]]]

_OPTION = "runtime_options.cuda_graphs"


def graphed(
    forward: Forward,
    runtime: BuiltIn,
    placement: Placement,
    padding: Mapping[str, int] | None = None,
) -> Forward:
    """Return `forward` with graphs for the shapes in the runtime's options. A CPU has none."""
    shapes = runtime.options.cuda_graphs
    if not shapes or placement.device.type != "cuda":
        return forward
    inputs = runtime.config.signature.inputs
    if not inputs or runtime.generating:
        raise InvalidConfig("needs declared inputs, and a model that does not generate", _OPTION)
    with torch.inference_mode(), torch.cuda.device(placement.device):
        return Graphs(forward, _cuda_recorder(forward), inputs, shapes, placement, padding)


class Graphs:
    """Runs each batch in the smallest graph that holds it, or in `forward` if none does.

    A shape is a number of items, followed by the lengths of the inputs' open axes. Spare rows are
    copies of the first. Lengths must match, unless `padding` gives values to lengthen the inputs
    with (default: 0); an output with three axes is then taken to have a row for each token.
    Outputs are valid until the next call.
    """

    def __init__(
        self,
        forward: Forward,
        record: Recorder,
        inputs: Sequence[TensorSpec],
        shapes: Sequence[Sequence[int]],
        placement: Placement,
        padding: Mapping[str, int] | None,
    ) -> None:
        self._forward, self._padding = forward, padding
        self._graphs: list[tuple[dict[str, Any], Callable[[], dict[str, Any]]]] = []
        # The largest is recorded first, so that the others can reuse its memory.
        for shape in sorted(shapes, key=math.prod, reverse=True):
            fixed = {spec.model_name: placement.tensor(_filler(spec, shape)) for spec in inputs}
            self._graphs.insert(0, (fixed, record(fixed)))

    def __call__(self, tensors: dict[str, Any]) -> dict[str, Any]:
        for fixed, replay in self._graphs:
            if self._holds(fixed, tensors):
                return self._replay(fixed, replay, tensors)
        return self._forward(tensors)

    def _holds(self, fixed: dict[str, Any], tensors: dict[str, Any]) -> bool:
        if fixed.keys() != tensors.keys():
            return False
        if self._padding is None:
            shapes = [(fixed[name].shape, tensor.shape) for name, tensor in tensors.items()]
            return all(room[1:] == own[1:] and room[0] >= own[0] for room, own in shapes)
        # Padding must not mend a text that is empty, or whose mask has another length.
        own, *others = {tensor.shape for tensor in tensors.values()}
        room = next(iter(fixed.values())).shape
        return not others and all(0 < a <= b for a, b in zip(own, room, strict=True))

    def _replay(
        self, fixed: dict[str, Any], replay: Callable[[], dict[str, Any]], tensors: dict[str, Any]
    ) -> dict[str, Any]:
        count, *lengths = next(iter(tensors.values())).shape
        for name, tensor in tensors.items():
            if self._padding is not None:
                fixed[name].fill_(self._padding.get(name, 0))
            fixed[name][tuple(map(slice, tensor.shape))] = tensor
            fixed[name][count:] = fixed[name][:1]
        outputs = {name: output[:count] for name, output in replay().items()}
        if self._padding is None:
            return outputs
        return {name: o[:, : lengths[0]] if o.ndim == 3 else o for name, o in outputs.items()}


def _cuda_recorder(forward: Forward) -> Recorder:
    # A break in the graph would read values on the host, which a replay cannot repeat.
    compiled = torch.compile(forward, fullgraph=True)
    # Graphs run one at a time, and their outputs are copied at once, so they can share memory.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(fixed: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        # Compiling and tuning must be over before the capture, and off the default stream.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                compiled(fixed)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream):
            outputs: dict[str, Any] = compiled(fixed)

        def replay() -> dict[str, Any]:
            graph.replay()
            return outputs

        return replay

    return record


def _filler(spec: TensorSpec, shape: Sequence[int]) -> Any:
    """Return an input of ones, or of its nearest bound, in a graph's shape."""
    count, *lengths = shape
    if (free := spec.model_shape.count(-1)) not in (0, len(lengths)):
        problem = f"{list(shape)} must be a number of items and {free} lengths, for {spec.name}"
        raise InvalidConfig(problem, _OPTION)
    axes = [lengths.pop(0) if axis == -1 else axis for axis in spec.model_shape]
    value = max(1, spec.min or 0) if spec.max is None else min(max(1, spec.min or 0), spec.max)
    return np.full((count, *axes), value, DTYPES[spec.datatype])
