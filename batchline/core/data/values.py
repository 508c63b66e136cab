"""Converts between arrays and the nested Python values that JSON and YAML give."""

import base64
import datetime
import math
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from batchline.core.data.tensors import (
    DTYPES,
    FLOATS,
    INTEGER_RANGES,
    TEXTS,
    Array,
    Misfit,
    cast,
    datatype_of,
    object_array,
    out_of_range,
)

MAX_RANK = 31
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def to_array(value: object, datatype: str, expected: str | None = None) -> Array:
    """Convert `value` to an array of a datatype, keeping its shape. Raise Misfit if it cannot.

    `expected` is what the message for a wrong type says was expected.
    """
    if isinstance(value, np.ndarray):
        if value.dtype != object or datatype in TEXTS or not value.size:
            return cast(value, datatype)
        value = value.tolist()
    elements, shape = _flatten(value)
    expected = expected or datatype
    if datatype in FLOATS:
        floats = [e if type(e) is float else _float(e, datatype, expected) for e in elements]
        return cast(np.array(floats, np.float64).reshape(shape), datatype)
    if datatype in TEXTS:
        return cast(object_array([_text(e, datatype, expected) for e in elements], shape), datatype)
    if len(elements) < 2 or not _fit_already(elements, datatype):
        convert = _boolean if datatype == "BOOL" else _integer
        elements = [convert(element, datatype, expected) for element in elements]
    return np.array(elements, DTYPES[datatype]).reshape(shape)


def as_numbers(value: object, booleans: bool, nulls: bool) -> object:
    """Turn booleans into 1 and 0, and nulls into NaN, each if asked. The rest stays as it is."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.astype(np.uint8) if booleans and value.dtype == bool else value
    elements, shape = _flatten(value.tolist() if isinstance(value, np.ndarray) else value)
    if booleans:
        elements = [int(e) if isinstance(e, bool | np.bool_) else e for e in elements]
    if nulls:
        elements = [math.nan if element is None else element for element in elements]
    return object_array(elements, shape)


def as_digits(value: object) -> object:
    """Turn whole numbers into their digits, and booleans into "1" and "0"."""
    elements, shape = _flatten(value.tolist() if isinstance(value, np.ndarray) else value)
    whole = (int, np.integer, np.bool_)
    return object_array([str(int(e)) if isinstance(e, whole) else e for e in elements], shape)


def from_digits(value: object) -> object:
    """Turn each text that spells a number into that number. The rest stays as it is."""
    elements, shape = _flatten(value.tolist() if isinstance(value, np.ndarray) else value)
    numbers = list(elements)
    for at, element in enumerate(elements):
        with suppress(ValueError):
            numbers[at] = float(element) if isinstance(element, str) else element
    return object_array(numbers, shape)


def to_plain(array: Array) -> Any:
    """Convert an array to nested lists that strict JSON can hold.

    Numbers that are not finite become strings, and bytes become base64.
    """
    datatype = datatype_of(array)
    if datatype == "BYTES":
        encoded = [{"b64": base64.b64encode(element).decode()} for element in array.flat]
        return object_array(encoded, array.shape).tolist()
    if datatype not in FLOATS:
        return (cast(array, datatype) if datatype == "DATETIME" else array).tolist()
    wide = array.astype(np.float64)
    plain = wide.astype(object)
    plain[np.isnan(wide)] = "NaN"
    plain[wide == math.inf] = "Infinity"
    plain[wide == -math.inf] = "-Infinity"
    return plain.tolist()


def describe(value: object) -> str:
    """Name a value's kind, for a message. The value itself is never quoted."""
    if value is None:
        return "null"
    if isinstance(value, bool | np.bool_):
        return "a boolean"
    if isinstance(value, int | float | Decimal | np.number):
        return "a number"
    kinds: dict[type, str] = {str: "a string", bytes: "bytes", dict: "an object", list: "a list"}
    return kinds.get(type(value), type(value).__name__)


def _flatten(value: object) -> tuple[list[Any], list[int]]:
    level: list[Any] = [value]
    shape: list[int] = []
    while level and _is_nested(level[0]):
        if len(shape) == MAX_RANK:
            raise Misfit(f"lists are nested more than {MAX_RANK} deep")
        length = len(level[0])
        for other in level:
            if not _is_nested(other) or len(other) != length:
                came = f"one of {len(other)}" if _is_nested(other) else describe(other)
                raise Misfit(f"ragged lists: a list of {length} stands beside {came}")
        shape.append(length)
        level = [element for row in level for element in row]
    return level, shape


def _fit_already(elements: list[Any], datatype: str) -> bool:
    """Return whether all are plain booleans or integers of the datatype, as a column's are."""
    kinds = set(map(type, elements))
    if datatype == "BOOL":
        return kinds == {bool}
    low, high = INTEGER_RANGES[datatype]
    return kinds == {int} and low <= min(elements) and max(elements) <= high


def _is_nested(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _wrong_type(element: object, expected: str) -> Misfit:
    return Misfit(f"expected {expected}, got {describe(element)}")


def _number(element: object, expected: str) -> int | float | Decimal:
    if isinstance(element, np.generic | np.ndarray) and not _is_nested(element):
        element = element.item()
    if isinstance(element, bool) or not isinstance(element, int | float | Decimal):
        raise _wrong_type(element, expected)
    return element


def _float(element: object, datatype: str, expected: str) -> float:
    if isinstance(element, str) and element in NON_FINITE:
        return NON_FINITE[element]
    number = _number(element, expected)
    if isinstance(number, float):
        return number
    nearest = float(Decimal(number))
    if math.isinf(nearest):
        raise out_of_range(number, datatype)
    return nearest


def _integer(element: object, datatype: str, expected: str) -> int:
    number = element if type(element) is int else _number(element, expected)
    low, high = INTEGER_RANGES[datatype]
    # The range comes first: int() of 1e999999999 would build a billion digits.
    if not low <= number <= high:
        raise out_of_range(number, datatype)
    if number != int(number):
        raise Misfit(f"expected {datatype}, got {str(number)[:40]}, not a whole number")
    return int(number)


def _boolean(element: object, datatype: str, expected: str) -> int:
    if not isinstance(element, bool | np.bool_):
        raise _wrong_type(element, expected)
    return bool(element)


def _text(element: object, datatype: str, expected: str) -> object:
    if isinstance(element, bytes) or (isinstance(element, str) and datatype != "BYTES"):
        return element
    if datatype == "DATETIME" and isinstance(element, datetime.date | np.datetime64):
        return element
    if datatype != "BYTES":
        raise _wrong_type(element, expected)
    if not (isinstance(element, dict) and element.keys() == {"b64"}):
        raise _wrong_type(element, f'{expected}, written as {{"b64": "…"}}')
    try:
        return base64.b64decode(element["b64"], validate=True)
    except (ValueError, TypeError) as error:
        raise Misfit("b64 is not valid base64") from error
