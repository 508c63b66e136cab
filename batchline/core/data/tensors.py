"""Defines the datatypes, and converts an array to one of them exactly."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from batchline.core.data import datetimes

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Datatype: TypeAlias = Literal[
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
    "FP16", "BF16", "FP32", "FP64", "STRING", "BYTES", "DATETIME",
]  # fmt: skip

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "STRING": np.dtype(object),
    "BYTES": np.dtype(object),
    "DATETIME": np.dtype(object),
}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})
# The datatypes whose elements are str or bytes. DATETIME holds ISO 8601; see `datetimes`.
TEXTS = frozenset({"STRING", "BYTES", "DATETIME"})
# What fills a place that has no value, where that is not 0.
BLANKS = {"STRING": "", "BYTES": b"", "DATETIME": datetimes.NAT, "BOOL": False}
INTEGER_RANGES: dict[str, tuple[int, int]] = {
    name: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for name, dtype in DTYPES.items()
    if dtype.kind in "iu"
}

NUMERIC_DATATYPES = {dtype: name for name, dtype in DTYPES.items() if name not in TEXTS}


class Misfit(ValueError):
    """A value does not fit its datatype, shape or bounds. The caller adds the path."""


def datatype_of(array: Array) -> str:
    """Return the datatype of an array. An empty array of text counts as STRING.

    So does a DATETIME tensor, which only its signature tells from other text.
    """
    if datatype := NUMERIC_DATATYPES.get(array.dtype):
        return datatype
    if array.dtype.kind == "M":
        return "DATETIME"
    if array.dtype.kind in "OUST":
        return "BYTES" if array.size and isinstance(array.flat[0], bytes) else "STRING"
    try:
        return NUMERIC_DATATYPES[_native(array).dtype]
    except KeyError:
        raise Misfit(f"arrays of {array.dtype} have no datatype here") from None


def object_array(elements: Sequence[object], shape: Sequence[int]) -> Array:
    """Return an array of Python objects, such as the elements of a STRING or BYTES tensor."""
    array = np.empty(len(elements), dtype=object)
    array[:] = elements
    return array.reshape(shape)


def cast(array: Array, datatype: str) -> Array:
    """Convert an array to a datatype, or raise Misfit if that would change a value.

    Floats may round. An array of numbers is copied only if its dtype differs.
    """
    if datatype == "DATETIME":
        return _cast_datetime(array)
    if datatype in TEXTS:
        return _cast_text(array, datatype)
    dtype = DTYPES[datatype]
    if array.dtype == dtype:
        return array
    if not array.size:
        return np.empty(array.shape, dtype)
    source = datatype_of(array)
    if source in TEXTS or (source == "BOOL") != (datatype == "BOOL"):
        raise Misfit(f"expected {datatype}, got {source}")
    if datatype in FLOATS:
        return _cast_float(_native(array), datatype)
    if source in FLOATS:
        array = array.astype(np.float64)
        fractional = ~np.isfinite(array) | (array != np.trunc(array))
        if fractional.any():
            raise Misfit(f"expected {datatype}, got {array[fractional][0]}, not a whole number")
    check_range(int(array.min()), datatype)
    check_range(int(array.max()), datatype)
    return array.astype(dtype)


def check_range(value: int, datatype: str) -> None:
    low, high = INTEGER_RANGES[datatype]
    if not low <= value <= high:
        raise out_of_range(value, datatype)


def out_of_range(value: object, datatype: str) -> Misfit:
    if datatype in INTEGER_RANGES:
        low, high = INTEGER_RANGES[datatype]
        span = f"{low} to {high}"
    else:
        largest = float(ml_dtypes.finfo(DTYPES[datatype]).max)  # type: ignore[no-untyped-call]
        span = f"{-largest:g} to {largest:g}"
    return Misfit(f"{str(value)[:40]} is outside the range of {datatype}, {span}")


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _cast_float(array: Array, datatype: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = _to_odd_fp32(array) if datatype == "BF16" else array
        result: Array = rounded.astype(DTYPES[datatype])
    infinite = np.isinf(result)
    if np.count_nonzero(infinite):
        overflowed = infinite & np.isfinite(array)
        if overflowed.any():
            raise out_of_range(array[overflowed][0], datatype)
    return result


def _to_odd_fp32(array: Array) -> Array:
    """Round to an odd FP32 where inexact, so that rounding again gives the nearest BF16."""
    exact = array.astype(np.float64)
    narrow = exact.astype(np.float32)
    even_and_inexact = (narrow != exact) & (narrow.view(np.uint32) & 1 == 0)
    toward = np.where(exact > narrow, np.float32(np.inf), np.float32(-np.inf))
    return np.where(even_and_inexact, np.nextafter(narrow, toward), narrow)


def _cast_datetime(array: Array) -> Array:
    try:
        return object_array(datetimes.check(array), array.shape)
    except ValueError as error:
        raise Misfit(f"expected {datetimes.EXPECTED}, got {error}") from None


def _cast_text(array: Array, datatype: str) -> Array:
    given, elements = array.ravel().tolist(), []
    if datatype == "STRING" and len(given) > 1:
        kinds = set(map(type, given))
        with suppress(UnicodeError):
            if kinds == {bytes}:
                return object_array(list(map(bytes.decode, given)), array.shape)
            if kinds == {str}:
                "".join(given).encode()
                return object_array(given, array.shape)
    for element in given:
        try:
            if isinstance(element, str):
                encoded = element.encode()
                elements.append(str(element) if datatype == "STRING" else encoded)
            elif isinstance(element, bytes):
                elements.append(element.decode() if datatype == "STRING" else bytes(element))
            else:
                raise Misfit(f"expected {datatype}, got {type(element).__name__}")
        except UnicodeError as error:
            raise Misfit(f"expected {datatype}, got text that is not valid UTF-8") from error
    return object_array(elements, array.shape)
