"""Converts between arrays and their elements, as row-major bytes or as a flat list."""

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from batchline.core.data.tensors import BLANKS, DTYPES, TEXTS, Array, Misfit, object_array
from batchline.core.data.values import to_array
from batchline.core.errors import BadRequest, InvalidInput

Buffer: TypeAlias = bytes | bytearray | memoryview
# Tensors in the order of the message. A format may leave some unnamed.
TensorList: TypeAlias = list[tuple[str | None, Array]]

_LENGTH = struct.Struct("<I")


class BadElement(InvalidInput):
    """An element does not fit its datatype.

    Only the protocol handler knows whether its `row` is an item.
    """

    def __init__(self, message: str, path: str, row: int = 0, rank: int = 0) -> None:
        super().__init__(message, path)
        self.row = row
        self.rank = rank


def from_bytes(
    data: Buffer, name: str, datatype: str, shape: Sequence[int], big_endian: bool = False
) -> Array:
    """Return an array that is a view of `data`, unless that is big-endian or text.

    The shape must have been claimed from a SizeBudget. Each element of text is a little-endian
    uint32 length and that many bytes.
    """
    count = math.prod(shape)
    if datatype in TEXTS:
        return object_array(_split(data, name, count), shape)
    dtype = DTYPES[datatype]
    if len(data) != count * dtype.itemsize:
        raise BadRequest(
            f"{datatype} of shape {list(shape)} takes {count * dtype.itemsize} bytes, "
            f"got {len(data)}",
            name[:256],
        )
    if datatype == "BOOL" and count and np.frombuffer(data, np.uint8).max() > 1:
        raise BadRequest("each byte of a BOOL tensor must be 0 or 1", name[:256])
    if big_endian:
        swapped = np.frombuffer(data, f">u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
        return swapped.view(dtype).reshape(shape)
    return np.ndarray(shape, dtype, data)


def to_bytes(array: Array) -> bytes:
    """Return an array's elements in the layout that `from_bytes` reads."""
    if array.dtype.kind == "M":
        array = to_array(array, "DATETIME")
    if array.dtype != object:
        return array.tobytes()
    return b"".join([part for e in as_bytes(array) for part in (_LENGTH.pack(len(e)), e)])


def as_bytes(array: Array) -> list[bytes]:
    """Return the elements of a tensor of text as a flat list of bytes."""
    return [e.encode() if isinstance(e, str) else e for e in array.ravel().tolist()]


def from_flat(values: Array | list[Any], name: str, datatype: str, shape: Sequence[int]) -> Array:
    """Return an array that holds these flat values exactly, or raise BadElement.

    The shape must have been claimed from a SizeBudget. With a null among the values it is an array
    of objects, and the signature decides whether that is allowed.
    """
    count = math.prod(shape)
    if len(values) != count:
        raise BadRequest(f"shape {list(shape)} takes {count} values, got {len(values)}", name[:256])
    try:
        return _convert(values, datatype).reshape(shape)
    except Misfit as error:
        cause = str(error)
    if isinstance(values, list) and None in values:
        filler = BLANKS.get(datatype, 0)
        filled = [filler if value is None else value for value in values]
        array = from_flat(filled, name, datatype, shape).astype(object)
        array[np.reshape([value is None for value in values], shape)] = None
        return array
    # Halving finds the first culprit without a Python step for each element.
    start, stop = 0, count
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            _convert(values[start:middle], datatype)
            start = middle
        except Misfit:
            stop = middle
    try:
        _convert(values[start:stop], datatype)
    except Misfit as error:
        cause = str(error)
    raise BadElement(cause, name[:256], start // math.prod(shape[1:]), len(shape))


def cannot_carry(form: str, name: str, what: str) -> BadRequest:
    return BadRequest(
        f"{form} cannot carry {what} exactly; leave this output out or ask for another format", name
    )


def _convert(values: Array | list[Any], datatype: str) -> Array:
    array = to_array(values, datatype)
    if array.ndim != 1:
        raise Misfit(f"expected {datatype}, got a list")
    return array


def _split(data: Buffer, name: str, count: int) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while len(elements) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(bytes(data[start:end]))
    if len(elements) != count or end != len(data):
        raise BadRequest(
            f"{len(data)} bytes do not hold exactly {count} BYTES elements, "
            "each a 4-byte little-endian length and that many bytes",
            name[:256],
        )
    return elements
