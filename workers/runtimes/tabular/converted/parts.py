"""Defines what a converted model's transformers and its last step have in common."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchline.core.data.tensors import Array, Tensors

# ONNX Runtime reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

onnxruntime.disable_telemetry_events()

# The smallest number that FP32 rounds to infinity.
_TOO_LARGE = 2.0**128 - 2.0**103


@dataclass(frozen=True)
class Host:
    """What a conversion needs from the runtime that loads it."""

    folder: Path
    # The model that holds the steps that stayed, and what gives an estimator's outputs.
    model: Any = None
    answer: Callable[[Any, Any], Tensors] | None = None
    # A session has its own copy of its graph. Only a converter, which stores it, needs the step's.
    keeps_graphs: bool = False

    def find(self, path: Sequence[int]) -> Any:
        """Return a step of the model. Each number of the path picks one of `inner_steps`."""
        step = self.model
        for position in path:
            step = inner_steps(step)[position][1]
        return step

    def session(self, graph: bytes) -> Any:
        # This key names a file, or an address in memory, from which a tensor would be read.
        if b"location" in graph:
            raise ValueError("a graph may not name data outside itself")
        settings = onnxruntime.SessionOptions()
        # Threads would add up the trees in another order than the library does.
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 4
        # A model has several small sessions, and an arena for each would never shrink.
        settings.enable_cpu_mem_arena = False
        # ONNX Runtime's own format has other ways to name such data.
        settings.add_session_config_entry("session.load_model_format", "ONNX")
        return onnxruntime.InferenceSession(graph, settings, ["CPUExecutionProvider"])


def inner_steps(step: Any) -> list[tuple[str, Any]]:
    """Return the named steps of a pipeline, a ColumnTransformer, a FeatureUnion or a search."""
    if hasattr(step, "best_estimator_"):
        return [("", step.best_estimator_)]
    named = getattr(step, "steps", None) or getattr(step, "transformers_", None)
    return [(name, inner) for name, inner, *_ in named or step.transformer_list]


class Refusals(msgspec.Struct, frozen=True, omit_defaults=True):
    """The library's error for each kind of number that a step refuses, or "" if it takes them."""

    missing: str = ""
    infinite: str = ""
    too_large: str = ""

    def check(self, matrix: Array) -> None:
        if not (self.missing or self.infinite or self.too_large):
            return
        sizes = np.abs(matrix)
        if sizes.max(initial=0) < _TOO_LARGE:
            return
        for message, found in (
            (self.missing, np.isnan(sizes)),
            (self.infinite, np.isinf(sizes)),
            (self.too_large, np.isfinite(sizes) & (sizes >= _TOO_LARGE)),
        ):
            if message and found.any():
                raise ValueError(message)


class ConvertedPart(msgspec.Struct, dict=True, kw_only=True, omit_defaults=True):
    """A step as it is stored. Its tag in the file never changes."""

    def open(self, host: Host) -> None:
        """Make it ready to run."""

    def run(self, data: Any) -> Any:
        raise NotImplementedError


class GraphPart(ConvertedPart, kw_only=True):
    """A step that runs an ONNX graph, whose one input `X` is a matrix in FP64."""

    graph: bytes
    refusals: Refusals = Refusals()

    def open(self, host: Host) -> None:
        session = host.session(self.graph)
        self.graph = self.graph if host.keeps_graphs else b""
        outputs = [output.name for output in session.get_outputs()]
        vars(self)["call"] = lambda matrix: session.run(outputs, {"X": matrix})

    def call(self, matrix: Array) -> list[Array]:
        raise RuntimeError("the step has not been opened")
