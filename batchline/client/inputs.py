"""Encodes a caller's inputs as a request body. The server checks them against the signature."""

import io
import math
import secrets
from base64 import b64encode
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import numpy as np

from batchline.client.frames import Column, cells_of, columns_of, is_frame, plain_cell
from batchline.codecs.native import binary_form
from batchline.codecs.native.binary_form import UNNAMED, Heading, Layout
from batchline.codecs.native.output_columns import COLUMNS_HEADER
from batchline.core.data.items import join_alike, single
from batchline.core.data.tensors import NUMERIC_DATATYPES, Array, object_array
from batchline.core.errors import BadRequest

# A DataFrame counts as an Iterable, which spares those who have no pandas its import.
Inputs: TypeAlias = Mapping[str, Any] | Iterable[Any] | Array | Path

_encode = msgspec.json.Encoder(decimal_format="number").encode
_PLAIN = frozenset({str, int, bool, type(None)})
_NEEDS_NAME = 'only the binary form takes a value with no name; write {"name": value}'


def reply_headers(binary: bool) -> dict[str, str]:
    """Return the headers that ask for results in the form that `read_results` takes."""
    return {"Accept": binary_form.MEDIA_TYPE if binary else "application/json", COLUMNS_HEADER: "1"}


def header_value(key: str) -> bytes:
    if not key.isprintable() or key != key.strip():
        raise BadRequest(f"a key must be printable, with no space at its ends; got {key[:80]!r}")
    return key.encode()


def idempotency_header(idempotency_key: str | None) -> dict[str, bytes]:
    """Return the header that makes all attempts at a call create only one request or job."""
    return {"Idempotency-Key": header_value(idempotency_key or secrets.token_hex(16))}


def write_request(
    inputs: Inputs,
    options: Mapping[str, Any],
    binary: bool,
    headers: Mapping[str, bytes],
    columns: Iterable[Any] | None = None,
) -> dict[str, Any]:
    """Return a request's `content` and `headers`, for httpx. Options that are None are left out."""
    labels = reply_headers(binary)
    labels["Content-Type"] = labels["Accept"]
    if columns is not None and not (binary and is_frame(inputs)):
        raise BadRequest("only for a DataFrame that is sent in the binary form", "columns")
    content = _write_body(inputs, options, binary, () if columns is None else as_names(columns))
    return {"content": content, "headers": {**labels, **headers}}


def as_names(columns: Iterable[Any]) -> tuple[str, ...]:
    """Take one name, or any collection of a DataFrame's labels, as the names of columns."""
    return (columns,) if isinstance(columns, str) else tuple(map(str, columns))


def _write_body(
    inputs: Inputs, options: Mapping[str, Any], binary: bool, columns: tuple[str, ...]
) -> bytes:
    items, layout = _find_items(inputs, binary)
    heading = Heading(tuple(items[0]["inputs"]), columns) if layout == "table" else None
    blocks = []
    for index, item in enumerate(items):
        given = item["inputs"]
        if not binary and UNNAMED in given:
            raise BadRequest(_NEEDS_NAME, f"items[{index}]")
        tensors = {n: t for n, v in given.items() if binary and (t := _tensor(v)) is not None}
        if tensors:
            blocks.append(single(index, tensors))
        item["inputs"] = {name: value for name, value in given.items() if name not in tensors}
    fields = {"items": items} | {name: v for name, v in options.items() if v is not None}
    try:
        document = _encode(_plain(fields))
    except (TypeError, UnicodeError) as error:
        raise BadRequest(f"the request cannot be written: {error}") from error
    if not binary:
        return document
    # Joining arrays of different datatypes would change their values.
    alike: dict[tuple[Any, ...], list[Any]] = {}
    for block in blocks:
        alike.setdefault(tuple(array.dtype for array in block.tensors.values()), []).append(block)
    joined = [block for group in alike.values() for block in join_alike(group)]
    return binary_form.encode(binary_form.BinaryMessage(document, joined, layout, heading))


def as_item(value: Any) -> dict[str, Any]:
    """Return an entry of `items`, given one, a dict of inputs or the only input's value."""
    if not isinstance(value, Mapping):
        value = {UNNAMED: value}
    item = value if _is_item(value) else {"inputs": value}
    return {**item, "inputs": {name: _content(each) for name, each in item["inputs"].items()}}


def _is_item(value: Mapping[str, Any]) -> bool:
    return isinstance(value.get("inputs"), Mapping)


def _find_items(inputs: Any, binary: bool) -> tuple[list[dict[str, Any]], Layout]:
    if is_frame(inputs):
        columns = columns_of(inputs)
        if binary:
            return [{"inputs": {name: _sendable(c) for name, c in columns.items()}}], "table"
        rows = zip(*columns.values(), strict=True)
        return [{"inputs": dict(zip(columns, row, strict=True))} for row in rows], "items"
    if isinstance(inputs, Mapping):
        return [as_item(inputs)], "items" if _is_item(inputs) else "by_rank"
    if isinstance(inputs, str | bytes | Path | io.BufferedIOBase) or hasattr(inputs, "__array__"):
        return [as_item(inputs)], "by_rank"
    return [
        as_item(value) for value in (inputs if isinstance(inputs, Iterable) else [inputs])
    ], "items"


def _content(value: Any) -> Any:
    """Return the bytes of a path or of an open binary file, and any other value as it is."""
    if isinstance(value, io.BufferedIOBase):
        return value.read()
    return value.read_bytes() if isinstance(value, Path) else value


def _sendable(column: Column) -> Any:
    """Return a column as a tensor, or as JSON.

    Cells that JSON cannot hold are sent as objects. Those fail their rows if the model takes the
    column, and otherwise do no harm.
    """
    if (tensor := _tensor(column)) is not None:
        return tensor
    cells = column if {*map(type, column)} <= _PLAIN else _plain(column)
    try:
        return msgspec.Raw(_encode(cells))
    except (TypeError, UnicodeError):
        return [cell if _is_json(cell) else {} for cell in cells]


def _is_json(cell: Any) -> bool:
    try:
        _encode(cell)
    except (TypeError, UnicodeError):
        return False
    return True


def _tensor(value: Any) -> Array | None:
    """Return the array to send as raw bytes, or None if the value stays JSON.

    Python's own numbers and lists stay JSON, since they have no datatype.
    """
    if isinstance(value, bytes):
        return object_array([value], ())
    if _is_not_finite(value):
        return np.array(value, np.float64)
    if isinstance(value, list) and value and all(isinstance(entry, bytes) for entry in value):
        return object_array(value, [len(value)])
    if isinstance(value, list) and value and all(isinstance(v, np.ndarray) for v in value):
        alike = len({(array.dtype, array.shape) for array in value}) == 1
        return _tensor(np.stack(value)) if alike else None
    if not hasattr(value, "__array__") or np.ma.is_masked(value):
        return None
    array = np.asarray(value)
    return array if array.dtype in NUMERIC_DATATYPES else None


def _is_not_finite(value: object) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, Decimal) and not value.is_finite()


def _plain(value: Any) -> Any:
    """Convert a value to what strict JSON can hold, with no digit lost."""
    if _is_not_finite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if value is None or type(value) in (float, int, str, bool):
        return value
    if isinstance(value, list | tuple):
        # Among texts, a NaN is a gap that pandas left, and must not become the text "NaN".
        texts = any(isinstance(entry, str) for entry in value)
        return [None if texts and _is_not_finite(entry) else _plain(entry) for entry in value]
    if isinstance(value, Mapping):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, bytes | bytearray):
        return {"b64": b64encode(value).decode()}
    if hasattr(value, "__array__") and (array := np.asanyarray(value)).dtype != np.longdouble:
        return _plain(cells_of(array))
    return plain_cell(value)
