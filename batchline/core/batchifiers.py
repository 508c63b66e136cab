"""Many items' tensors to one call of the model, and back. Only batchifiers know the batch axis."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchline.core import options as _options
from batchline.core.config import Choice
from batchline.core.errors import InvalidConfig
from batchline.core.items import Block
from batchline.core.signature import Signature
from batchline.core.tensors import Tensors


class Stack:
    """Items of equal shapes share a batch."""

    Options: ClassVar[type[_options.Options]] = _options.Options

    def __init__(self, options: Any, signature: Signature) -> None:
        self.options = options
        self.signature = signature

    def group(self, blocks: Sequence[Block]) -> list[list[Block]]:
        """Sort blocks, whose parameters are equal, into those that may share a call."""
        groups: dict[Hashable, list[Block]] = {}
        for block in blocks:
            groups.setdefault(block.layout(), []).append(block)
        return list(groups.values())

    def batchify(self, blocks: Sequence[Block]) -> Tensors:
        """The model's inputs for one group: new arrays, which the model may overwrite."""
        names = blocks[0].tensors
        return {name: np.concatenate([block.tensors[name] for block in blocks]) for name in names}

    def unbatchify(self, outputs: Mapping[str, Any], blocks: Sequence[Block]) -> Mapping[str, Any]:
        """Each output as an array or a list with an entry an item, in the order of `blocks`."""
        return outputs


class Whole(Stack):
    """The model has no batch axis: each call is one item, with its tensors as they came."""

    def batchify(self, blocks: Sequence[Block]) -> Tensors:
        (block,) = blocks
        return {name: array.copy() for name, array in block.row(0).items()}

    def unbatchify(self, outputs: Mapping[str, Any], blocks: Sequence[Block]) -> Mapping[str, Any]:
        return {name: [value] for name, value in outputs.items()}


BATCHIFIERS: dict[str, type[Stack]] = {"stack": Stack, "none": Whole}


def batchifier_options(choice: Choice) -> _options.Options:
    if choice.name not in BATCHIFIERS:
        known = ", ".join(BATCHIFIERS)
        raise InvalidConfig(f"unknown batchifier {choice.name!r}; expected {known}", "batchifier")
    kind = BATCHIFIERS[choice.name].Options
    return _options.parse_options(choice.options, kind, "batchifier.options")


def make_batchifier(choice: Choice, signature: Signature) -> Stack:
    options = batchifier_options(choice)
    return BATCHIFIERS[choice.name](options, signature)
