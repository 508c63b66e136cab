"""What the servers are asked to do. Each file here defines one `workload`, named after the file."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.wires import Array


def answers(model: Path, requests: list[Array]) -> list[Array]:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return [session.run(["y"], {"x": x})[0] for x in requests]


@dataclass(frozen=True)
class Workload:
    """A model from `x` to `y`, and how it is called."""

    save_model: Callable[[Path], None]
    # One request's `x`, whose first axis counts its items.
    request: Callable[[np.random.Generator], Array]
    connections: tuple[int, ...]
    # The limits, in requests, that a peer tries with batching on.
    batches: tuple[int, ...]
    binary: bool = False
    # Whether the model's work outweighs a request's. Then every server gets one model process.
    heavy: bool = False
    # ONNX Runtime's, on every server. None is one a core.
    threads: int | None = 1
    # The ending of the model's file, and what the model's own library answers to some requests.
    suffix: str = ".onnx"
    answers: Callable[[Path, list[Array]], list[Array]] = answers
    # How many requests are compared with their own answers before any load.
    checked: int = 4


@dataclass(frozen=True, eq=False)
class Prepared:
    """A workload with its model on disk, differing requests, and its library's own answers."""

    name: str
    workload: Workload
    model: Path
    requests: list[Array]
    answers: list[Array]

    @property
    def items(self) -> int:
        """In one request."""
        return len(self.requests[0])


def names() -> list[str]:
    """The light ones first, and from the smallest request to the largest."""

    def weight(name: str) -> tuple[bool, bool, int]:
        each = load(name)
        return each.threads is None, each.heavy, each.request(np.random.default_rng(0)).nbytes

    return sorted((module.name for module in pkgutil.iter_modules(__path__)), key=weight)


def load(name: str) -> Workload:
    workload: Workload = importlib.import_module(f"{__name__}.{name}").workload
    return workload


def prepare(name: str, folder: Path, workload: Workload | None = None) -> Prepared:
    """With twice as many requests as connections, so that those open at one time differ."""
    workload = workload or load(name)
    model = folder / f"{name}{workload.suffix}"
    workload.save_model(model)
    random = np.random.default_rng(1)
    requests = [workload.request(random) for _ in range(2 * max(workload.connections))]
    return Prepared(name, workload, model, requests, workload.answers(model, requests))
