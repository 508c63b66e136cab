"""What the servers are asked to do. Each file here defines one `workload`, named after the file."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.wires import Arrays


@dataclass(frozen=True)
class Workload:
    """`inputs` makes one request: arrays whose first axis counts its items."""

    save_model: Callable[[Path], None]
    inputs: Callable[[np.random.Generator], Arrays]
    connections: tuple[int, ...]
    binary: bool = False


@dataclass(frozen=True)
class Prepared:
    """A workload with its model on disk, its request, and ONNX Runtime's own answer to it."""

    name: str
    workload: Workload
    model: Path
    inputs: Arrays
    expected: Arrays


def names() -> list[str]:
    """From the smallest request to the largest."""

    def size(name: str) -> int:
        return sum(x.nbytes for x in _load(name).inputs(np.random.default_rng(0)).values())

    return sorted((module.name for module in pkgutil.iter_modules(__path__)), key=size)


def prepare(name: str, folder: Path) -> Prepared:
    workload = _load(name)
    model = folder / f"{name}.onnx"
    workload.save_model(model)
    inputs = workload.inputs(np.random.default_rng(1))
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    outputs = [output.name for output in session.get_outputs()]
    expected = dict(zip(outputs, session.run(outputs, inputs), strict=True))
    return Prepared(name, workload, model, inputs, expected)


def _load(name: str) -> Workload:
    workload: Workload = importlib.import_module(f"{__name__}.{name}").workload
    return workload
