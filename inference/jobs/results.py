"""Turns results into a table in the output's form, so that the output is just its parts joined."""

import base64
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchline.codecs.native.json_body import item_results_of
from batchline.codecs.tensors import json_tensors
from batchline.core.data.items import Block, Items, join_alike
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import DTYPES, TEXTS, Array
from batchline.core.data.values import to_plain
from inference.jobs.options import OutputFormat
from inference.jobs.readers import times
from inference.jobs.readers.jsonl import as_text
from inference.jobs.readers.keeping import in_full, is_id_name
from inference.jobs.readers.rows import Chunk

# In every table of results; null for a row that succeeded.
ERROR_CODE = "error_code"
# JSON Lines has one other column, of whole lines.
LINE = "line"
# The version that scored a row, as `iris@3`.
VERSION = "model_version"

_OWN_COLUMNS = frozenset({"row", "id", "status", ERROR_CODE, "error"})
# In CSV, a larger output is one cell of JSON.
MAX_SPREAD = 1024
_FORMULA = r"^[\s\p{Z}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|^[\t\r]"
_SIGNED_NUMBER = r"^[+-][0-9.,]*[0-9]([eE][+-]?[0-9]+)?$"


def render(
    chunk: Chunk,
    results: Items,
    start: int,
    specs: Sequence[TensorSpec],
    form: OutputFormat,
    version: str = "",
) -> pa.Table:
    """Return the table of results for `chunk`, which comes after `start` other rows.

    Each row records `version`, if one is given.
    """
    count = len(chunk)
    codes = _sparse(count, {index: error.code for index, error in results.errors.items()})
    rows = np.arange(start, start + count) if chunk.indexes is None else chunk.indexes
    ids = pa.array(rows).cast(pa.string())
    ids = ids if chunk.ids is None else pc.coalesce(chunk.ids, ids)
    blocks = [part for block in join_alike(results.blocks) for part in _finite_apart(block)]
    results = Items(count, blocks, results.errors)
    if form == "jsonl":
        return pa.table({ERROR_CODE: codes, LINE: _lines(chunk, results, ids, rows, version)})

    scored_by = {VERSION: pa.repeat(version, count)} if version else {}
    own = _OWN_COLUMNS | scored_by.keys()
    outputs: dict[str, pa.Array] = {}
    for spec in specs:
        name = f"output.{spec.name}" if spec.name in own else spec.name
        outputs |= _output(name, spec, results, form)
    columns = {"row": pa.array(rows + 1)} | ({} if chunk.ids is None else {"id": ids})
    for name, column in chunk.kept.items():
        # The parts of a job of format 2, which has no `version`, must stay alike.
        column = in_full(column) if form == "csv" and version and is_id_name(name) else column
        # Ids that are kept stay as they came, with their type and their gaps, to be joined on.
        if name != "id" and (name in own or name in outputs):
            while (name := f"input.{name}") in chunk.kept:
                pass
        columns[name] = _kept(column, chunk.kept_is_json, form)
    columns["status"] = pc.if_else(codes.is_null(), "ok", "error")
    messages = _sparse(count, {index: str(error) for index, error in results.errors.items()})
    table = pa.table(columns | outputs | {ERROR_CODE: codes, "error": messages} | scored_by)
    return escape_formulas(table) if form == "csv" else table


def _finite_apart(block: Block) -> list[Block]:
    """Split a block that has a NaN or an infinity into single rows.

    Beside such a value, floats get more digits in JSON, and a row's text must not depend on other
    rows.
    """
    floats = [array for array in block.tensors.values() if array.dtype.kind == "f"]
    if all(np.isfinite(array).all() for array in floats):
        return [block]
    return [block.slice(at, at + 1) for at in range(len(block))]


def _lines(chunk: Chunk, results: Items, ids: pa.Array, rows: Array, version: str) -> pa.Array:
    entries = item_results_of(ids.to_pylist(), results)
    for index in results.errors:
        entries[index]["row"] = int(rows[index]) + 1
    for name, column in chunk.kept.items():
        values = _values(column)
        if chunk.kept_is_json:
            values = [text and orjson.Fragment(text) for text in values]
        for entry, value in zip(entries, values, strict=True):
            entry.setdefault("kept", {})[name] = value
    for entry in entries if version else ():
        entry[VERSION] = version
    return pa.array(
        (as_json(entry, orjson.OPT_APPEND_NEWLINE) for entry in entries), pa.large_binary()
    )


def _output(name: str, spec: TensorSpec, results: Items, form: str) -> dict[str, pa.Array]:
    blocks = [block for block in results.blocks if spec.name in block.tensors]
    order = np.full(results.count, -1)
    given = [index for block in blocks for index in block.indexes]
    order[given] = np.arange(len(given))
    # Where no row has this output, the column still needs its type.
    none = np.empty((0, *map(abs, spec.shape)), DTYPES[spec.datatype])
    arrays = [block.tensors[spec.name] for block in blocks or [Block([], {spec.name: none})]]
    positions = pa.array(order, mask=order < 0)

    def column(parts: Iterable[pa.Array]) -> pa.Array:
        return pa.concat_arrays(list(parts)).take(positions)

    if form == "parquet":
        return {name: column(nested(array, spec.datatype) for array in arrays)}
    if -1 in spec.shape or not 0 < math.prod(spec.shape) <= MAX_SPREAD:
        texts = ([*map(as_json, json_tensors.writable(array))] for array in arrays)
        return {name: column(pa.array(each, pa.large_string()) for each in texts)}
    axes: list[Sequence[object]] = [range(length) for length in spec.shape]
    if spec.name == "contributions" and 0 < len(spec.columns) == len(set(spec.columns)):
        axes = [*[spec.classes or axis for axis in axes[:-1]], spec.columns]
    return {
        "_".join([name, *(str(axis[i]) for axis, i in zip(axes, at, strict=True))]): for_csv(
            column(nested(array[:, *at], spec.datatype) for array in arrays)
        )
        for at in np.ndindex(spec.shape)
    }


def nested(array: Array, datatype: str) -> pa.Array:
    """Return many items' stacked tensors as a column of values, or of nested lists."""
    if datatype in TEXTS:
        kind = pa.large_binary() if datatype == "BYTES" else pa.large_string()
        column = pa.array(array.ravel(), kind)
    else:
        # Few readers of Parquet know 16-bit floats.
        column = pa.array(
            array.ravel().astype("f4") if datatype in ("FP16", "BF16") else array.ravel()
        )
    for axis in reversed(range(1, array.ndim)):
        offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
        column = pa.ListArray.from_arrays(offsets, column)
    return column


def _kept(column: pa.Array, is_json: bool, form: str) -> pa.Array:
    if is_json:
        return pa.array([text and as_text(text) for text in column.to_pylist()], pa.large_string())
    return for_csv(column) if form == "csv" else column


def for_csv(column: pa.Array) -> pa.Array:
    """Return a column as CSV can hold it: bytes as base64, and lists as JSON."""
    kind = column.type
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        cells = [cell and base64.b64encode(cell) for cell in column.to_pylist()]
    elif types.is_nested(kind):
        cells = [cell if cell is None else as_json(cell) for cell in column.to_pylist()]
    else:
        return times.as_text(column) if types.is_duration(kind) else column
    return pa.array(cells, pa.large_string())


def escape_formulas(table: pa.Table) -> pa.Table:
    """Put an apostrophe before each text that a spreadsheet would run as a formula."""

    def guard(column: Any) -> Any:
        if not (types.is_string(column.type) or types.is_large_string(column.type)):
            return column
        formula = pc.match_substring_regex(column, _FORMULA)
        risky = pc.and_not(formula, pc.match_substring_regex(column, _SIGNED_NUMBER))
        return pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)

    names = guard(pa.array(table.column_names)).to_pylist()
    return pa.table([guard(column) for column in table.columns], names)


def _values(column: pa.Array) -> Any:
    if types.is_floating(column.type):
        values, valid = column.to_numpy(zero_copy_only=False), column.is_valid().to_pylist()
        return [
            (value if math.isfinite(value) else to_plain(np.array(value))) if given else None
            for value, given in zip(values, valid, strict=True)
        ]
    # Python's times have no nanoseconds.
    return (times.as_text(column) if types.is_temporal(column.type) else column).to_pylist()


def as_json(value: object, option: int = 0) -> bytes:
    return orjson.dumps(value, _unusual, orjson.OPT_SERIALIZE_NUMPY | option)


def _unusual(value: object) -> object:
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


def _sparse(count: int, texts: dict[int, str]) -> pa.Array:
    if not texts:
        return pa.nulls(count, pa.string())
    return pa.array([texts.get(index) for index in range(count)], pa.string())
