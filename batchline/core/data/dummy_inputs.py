"""Makes dummy inputs to warm up and test a model. Their values are small and always the same."""

import math
from typing import Any

import numpy as np

from batchline.core.data.checks import check_rows
from batchline.core.data.columns import TEXTS_OF_DTYPES
from batchline.core.data.items import Block
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS, INTEGER_RANGES, TEXTS, Array, object_array

# The length of an open axis. Convolutions and pooling need the longer one.
SHORT, LONG = 4, 32
_MAX_ELEMENTS = 2**24
_TEXTS = (("hello", "good day"), ("a small cat", "the sea is calm"))
_DATETIMES = (("2024-03-01T10:30:00", "2024-03-02T12:00:00"), ("2023-08-20", "2023-11-15T18:45:10"))


def dummy_item(
    signature: Signature,
    variant: int = 0,
    length: int = SHORT,
    *,
    binary: bool = False,
    like: Block | None = None,
) -> Block | None:
    """Return one checked dummy item, or None if the signature allows no small one.

    Variants 0 and 1 differ. `binary` keeps numbers to 0 and 1, as masks and flags need. With
    `like`, the item has that one's names, shapes and parameters.
    """
    if like:
        shapes = {name: array.shape[1:] for name, array in like.tensors.items()}
    else:
        # Defaults are values that the author chose, so they stay.
        required = [s for s in signature.inputs if s.default is None and not s.optional]
        shapes = {
            spec.name: tuple(length if axis == -1 else axis for axis in spec.shape)
            for spec in required or signature.inputs
        }
    if sum(map(math.prod, shapes.values())) > _MAX_ELEMENTS:
        return None
    random = np.random.default_rng(variant)
    row = {
        spec.name: _values(spec, random.random(shapes[spec.name]), variant, binary)
        for spec in signature.inputs
        if spec.name in shapes
    }
    blocks = check_rows(signature, [row], [like.parameters if like else {}]).blocks
    return blocks[0] if blocks else None


def _values(spec: TensorSpec, uniform: Array, variant: int, binary: bool) -> Array:
    # Variant 0 is all first values; variant 1 starts with the second.
    second = np.array((uniform < 0.5) & bool(variant))
    second.flat[:1] = bool(variant)
    if spec.categories:
        ends = (spec.categories[0], spec.categories[-1])
        return np.asarray(object_array(ends, [2])[second.astype(int)], object)
    if spec.datatype in TEXTS:
        words = _dummy_texts(spec)[variant]
        return object_array([words[int(u * 2)] for u in uniform.flat], uniform.shape)
    if spec.datatype == "BOOL":
        return np.asarray(~second)
    if spec.datatype in FLOATS and not binary:
        return np.asarray(_within(0.1 + 0.4 * (uniform + variant), spec.min, spec.max))
    low, high = INTEGER_RANGES.get(spec.datatype, INTEGER_RANGES["INT64"])
    low = low if spec.min is None else max(low, math.ceil(spec.min))
    high = high if spec.max is None else min(high, math.floor(spec.max))
    first = min(max(1, low), high)
    steps = (-1, 1) if binary else (1, -1)
    other = next((first + step for step in steps if low <= first + step <= high), first)
    return np.asarray(np.array([first, other])[second.astype(int)])


def _dummy_texts(spec: TensorSpec) -> tuple[tuple[str, str], ...]:
    if spec.datatype == "DATETIME":
        return _DATETIMES
    kind = (spec.dtype or "").partition("[")[0]
    return tuple((text, text) for text in TEXTS_OF_DTYPES.get(kind, ())) or _TEXTS


def _within(values: Array, low: float | None, high: float | None) -> Any:
    """Move values between 0 and 1 inside the bounds, if those cut into that range."""
    start = max(0, -math.inf if low is None else low)
    if high is None or high >= start + 1:
        return start + values
    start = max(high - 1, -math.inf if low is None else low)
    return start + values * (high - start)
