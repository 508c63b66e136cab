"""Defines `Runtime`, the interface between a worker and a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batchline.core.data.tensors import Tensors


class Runtime:
    """Loads a version's files and runs batches. A `python` version's model.py subclasses it."""

    def load(self, path: Path, device: str) -> None:
        """Do the costly set-up. `path` is the version's folder; `device` is "cpu" or "cuda:N"."""

    def predict(self, inputs: Tensors) -> Mapping[str, Any]:
        """Run one batch.

        Each input has a batch axis; STRING and BYTES are object arrays of str and bytes. Each
        output is an array with the batch axis, or a list with an entry an item, in which None
        leaves out an optional output. With a second argument named `parameters`, only items
        with equal parameters share a batch, and it receives them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define predict(self, inputs)")
