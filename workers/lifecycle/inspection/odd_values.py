"""Makes missing and extreme values, to expose a model that fills gaps or clips from its batch."""

import math
from collections.abc import Callable

import numpy as np

from batchline.core.data.checks import check_rows, with_nulls
from batchline.core.data.items import Block
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, Array, object_array

# Gives an input's odd value in place of its usual one. None is a caller's null.
Change = Callable[[TensorSpec, Array], Array | None]


def missing(spec: TensorSpec, usual: Array) -> Array | None:
    """Return what stands for a missing value in this input, or its usual value if nothing does."""
    if spec.nullable:
        return None
    if spec.datatype in FLOATS and (spec.min, spec.max) == (None, None):
        return np.full(usual.shape, np.nan)
    if spec.optional:
        return None
    if spec.datatype == "STRING":
        return object_array([""] * usual.size, usual.shape)
    return usual


def extreme(sign: int, device: str) -> Change:
    """Return a change to very high numbers within bounds, or to very low ones if `sign` is -1."""

    def change(spec: TensorSpec, usual: Array) -> Array:
        low = -math.inf if spec.min is None else spec.min
        high = math.inf if spec.max is None else spec.max
        if spec.datatype in FLOATS:
            far = 1e4 if spec.datatype == "FP16" else 1e6
            return np.full(usual.shape, min(max(sign * far, low), high))
        # On a GPU, an index that is out of range ends the process.
        if spec.datatype in INTEGER_RANGES and (device == "cpu" or sign < 0):
            far = min(1000, INTEGER_RANGES[spec.datatype][1]) if sign > 0 else 0
            return np.full(usual.shape, int(min(max(far, low), high)))
        return usual

    return change


def only(name: str, change: Change) -> Change:
    """Return a change that applies `change` to one input alone."""
    return lambda spec, usual: change(spec, usual) if spec.name == name else usual


def changed(signature: Signature, item: Block, change: Change) -> Block | None:
    """Return the item with its inputs changed, or None if nothing changes or it becomes invalid."""
    usual = item.row(0)
    row = {s.name: change(s, usual[s.name]) for s in signature.inputs if s.name in usual}
    if all(row[name] is usual[name] for name in row):
        return None
    blocks = check_rows(
        signature, [with_nulls(signature, item).row(0) | row], [item.parameters]
    ).blocks
    return blocks[0] if blocks else None
