"""Converts between JSON and arrays, with no Python object per number when the JSON is plain.

A format decodes its envelope with msgspec and leaves each tensor as `msgspec.Raw`.
"""

import json
import math
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import orjson
import simdjson

from batchline.codecs.tensors import json_sizes
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import (
    DTYPES,
    FLOATS,
    INTEGER_RANGES,
    TEXTS,
    Array,
    Misfit,
    cast,
    datatype_of,
)
from batchline.core.data.values import MAX_RANK, to_array, to_plain
from batchline.core.system.reservations import reserved

_INTEGER_CHARACTERS = b"0123456789- \t\r\n"
_NUMBER_CHARACTERS = _INTEGER_CHARACTERS + b"+.eE"
_ELEMENT_CHARACTERS = _NUMBER_CHARACTERS + b'true false "NaN" "Infinity"'
# For each datatype: the characters of its numbers, and simdjson's and memoryview's type codes.
_PLAIN: dict[str, tuple[bytes, Any, Any]] = {
    **dict.fromkeys(FLOATS, (_NUMBER_CHARACTERS, "d", "d")),
    **dict.fromkeys(INTEGER_RANGES, (_INTEGER_CHARACTERS, "i", "q")),
    "UINT64": (_INTEGER_CHARACTERS, "u", "Q"),
}
_FEW = 32
_UNNESTED = bytes.maketrans(b"[]", b"  ")
_NON_FINITE = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)
_MANY = 2**10
_TEXT_BYTES_A_BYTE = 3
_PIECE_BYTES = 2**18
# A parser keeps buffers of several times the longest text that it has read.
_KEPT_BYTES = 2**20


class _ThreadParser(threading.local):
    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_local = _ThreadParser()


def read_tensor(text: bytes, datatype: str, limits: Limits, expected: str | None = None) -> Array:
    """Return an array with the JSON's shape and exact values. Raises Misfit if they do not fit."""
    array = read_numbers(text, datatype, limits)
    if array is None:
        json_sizes.Values(limits).claim(text)
        return to_array(read_values(text, limits), datatype, expected)
    return array


def read_numbers(text: bytes, datatype: str, limits: Limits) -> Array | None:
    """Read valid JSON as an array. Return None unless it is a full rectangle that all fits."""
    array = _read_plain(text, datatype, limits) if len(text) < _KEPT_BYTES else None
    if array is None and datatype not in TEXTS and text.startswith(b"[") and b"null" not in text:
        return _read_in_pieces(text, datatype, limits)
    return array


def read_values(text: bytes, limits: Limits) -> Any:
    """Read JSON into Python values for `to_array`, with no digit lost. This is the slow path.

    It takes a bare NaN too. A request's text must first be claimed from its `json_sizes.Values`.
    """
    check_depth(text, limits)
    if len(text) > limits.max_elements:
        limits.check_elements(json_sizes.count_values(text))
    try:
        return json.loads(text.decode(), parse_float=_exact, parse_constant=str)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise Misfit(f"not valid JSON: {str(error)[:200]}") from error


def check_depth(text: bytes, limits: Limits) -> None:
    many = text.count(b"[") + text.count(b"{") > limits.max_depth
    if many and json_sizes.depth_and_length(text)[0] > limits.max_depth:
        raise Misfit(f"nested more than {limits.max_depth} deep (BATCHLINE_MAX_DEPTH)")


def writable(array: Array) -> Any:
    """Return a form of the array that `encode` writes as nested lists.

    Indexing it gives the same for each row. Non-finite numbers are spelled as strings, and bytes as
    `{"b64": …}`.
    """
    kind, many = array.dtype.kind, array.size > _MANY
    if many:
        reserved().expect_reply(array.nbytes * _TEXT_BYTES_A_BYTE)
    if array.ndim and array.size and (kind in "biu" or (kind == "f" and _all_finite(array))):
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    if (many and datatype_of(array) in FLOATS) or (kind == "f" and array.ndim and array.size):
        return _Spelled(array)
    return to_plain(array)


def encode(value: object) -> bytes:
    """Encode strict JSON. A float gets the fewest digits that read back to it in its datatype."""
    return orjson.dumps(value, _Spelled.text, orjson.OPT_SERIALIZE_NUMPY)


def repeated(value: object) -> orjson.Fragment:
    """Return a caller's decoded JSON for `encode`, which cannot write integers past 64 bits."""
    return orjson.Fragment(msgspec.json.encode(value))


class _Spelled:
    """Writes an array of floats that orjson cannot write: BF16, or some not finite.

    A row's digits do not depend on the other rows, which may be other callers'.
    """

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: int) -> Any:
        row = self._array[index, ...]
        if row.size > _FEW:
            return _Spelled(row).text()
        if row.dtype.kind == "f" and _all_finite(row):
            return row.copy()[()]
        return to_plain(row)

    def text(self) -> orjson.Fragment:
        array = self._array
        array = np.require(
            array, array.dtype if array.dtype.kind == "f" else np.float32, ["C", "A"]
        )
        odd = array[~np.isfinite(array)]
        words = _NON_FINITE[(odd > 0) + 2 * (odd < 0)]
        return orjson.Fragment(encode(array).replace(b"null", b"%b") % tuple(words))


def _read_plain(text: bytes, datatype: str, limits: Limits) -> Array | None:
    """Read JSON that has only numbers of the datatype's own kind. This is the fast path."""
    if datatype not in _PLAIN:
        return None
    characters, buffer_type, code = _PLAIN[datatype]
    skeleton = text.translate(None, characters)
    shape = (_small_rectangle if len(skeleton) < 1000 else _rectangle)(skeleton)
    if not shape or len(shape) > limits.max_depth:
        return None
    count = math.prod(shape)
    limits.check_elements(count)
    try:
        parsed: Any = (_local.parser if len(text) < _KEPT_BYTES else simdjson.Parser()).parse(text)
        numbers = memoryview(parsed.as_buffer(of_type=buffer_type)).cast(code)
        return cast(np.asarray(numbers).reshape(shape), datatype)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        return None


def _read_in_pieces(text: bytes, datatype: str, limits: Limits) -> Array | None:
    """Read a long text, or one with booleans or spelled numbers, a piece at a time."""
    shape = _rectangle(text.translate(None, _ELEMENT_CHARACTERS))
    if not shape or len(shape) > limits.max_depth:
        return None
    count = math.prod(shape)
    limits.check_elements(count)
    reserved().expect(len(text) + count * DTYPES[datatype].itemsize)
    flat, filled, start = np.empty(count, DTYPES[datatype]), 0, 0
    while start < len(text):
        comma = text.find(b",", start + _PIECE_BYTES)
        end = comma if comma > 0 else len(text)
        piece = b"[%b]" % text[start:end].translate(_UNNESTED)
        try:
            if (part := _read_plain(piece, datatype, limits)) is None:
                part = to_array(read_values(piece, limits), datatype)
        except Misfit:
            return None
        flat[filled : filled + part.size] = part
        filled, start = filled + part.size, end + 1
    return flat.reshape(shape) if filled == count else None


def _all_finite(array: Array) -> bool:
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)


def _exact(digits: str) -> float | Decimal:
    """Parse a number as a float, or as a Decimal if an integer or an overflow may depend on it."""
    number = float(digits)
    return Decimal(digits) if number.is_integer() or math.isinf(number) else number


def _rectangle(skeleton: bytes) -> tuple[int, ...] | None:
    """Return the shape that these brackets and commas form, or None if it is no rectangle."""
    rank = len(skeleton) - len(skeleton.lstrip(b"["))
    if rank > MAX_RANK:
        return None
    shape: list[int] = []
    element = b""
    for level in range(1, rank + 1):
        # The first list of this level ends at the first run of `level` closing brackets.
        size = skeleton.find(b"]" * level) + level - (rank - level)
        length = max((size - 1) // (len(element) + 1), 1)
        element = b"[" + (element + b",") * (length - 1) + element + b"]"
        shape.insert(0, length)
    return tuple(shape) if element == skeleton else None


_small_rectangle = lru_cache(maxsize=256)(_rectangle)
