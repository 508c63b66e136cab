"""Defines `Translator`, which converts between what callers send and what a model takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from batchline.core.config import options as _options
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Tensors


@dataclass(frozen=True, slots=True)
class Item:
    """One caller's checked item. `state` carries notes from `preprocess` to `postprocess`."""

    inputs: Tensors
    parameters: Parameters
    state: dict[str, Any] = field(default_factory=dict)


class Translator:
    """Turns one item into the model's tensors, and the model's tensors into its outputs.

    It runs in the worker and never sees a batch axis. Raise InvalidInput for an item that cannot be
    used; the rest of its batch still runs.
    """

    Options: ClassVar[type[_options.Options]] = _options.Options
    # Whether `preprocess` may run for several items at once, in threads, to keep a GPU fed.
    parallel: ClassVar[bool] = False

    def __init__(self, options: Any) -> None:
        self.options = options

    def load(self, path: Path, model: Signature) -> Signature:
        """Set up from the version's folder and the model's signature.

        Return the signature that callers see.
        """
        return model

    def preprocess(self, item: Item) -> Mapping[str, Any]:
        """Return the model's inputs for this item."""
        return item.inputs

    def postprocess(self, item: Item, outputs: Tensors) -> Mapping[str, Any]:
        """Return the caller's outputs, given the model's outputs for this item."""
        return outputs
