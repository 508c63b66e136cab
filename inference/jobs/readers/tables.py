"""Turns a table's columns into checked items.

Columns are converted whole. Only an unusual cell is read on its own, as a Python object.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from pyarrow import types

from batchline.codecs.files.table_layout import ColumnFeed, TableLayout
from batchline.codecs.native.json_body import read_parameters
from batchline.codecs.tensors import json_tensors
from batchline.core.data.checks import check_columns, check_parameters, check_rows
from batchline.core.data.columns import NA_VALUES
from batchline.core.data.items import Block, Items
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, TEXTS, Array, Misfit, cast
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from inference.jobs.options import DateOrder
from inference.jobs.readers import dates, numbers, times
from inference.jobs.readers.keeping import distinct_names, in_full
from inference.jobs.readers.rows import Chunk, Reading

# Values with a first axis that counts rows, and a mask of the rows whose value is not there.
Dense = tuple[Array, Array]
_FAILED_FORMULAS = (
    "#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!",
)  # fmt: skip


class TableReader:
    """Checks a table's rows. Only a file in which every cell is text has a `notation`."""

    def __init__(
        self,
        layout: TableLayout,
        reading: Reading,
        notation: numbers.Notation | None = None,
        date_orders: Mapping[int, DateOrder] = {},
        is_sheet: bool = False,
    ) -> None:
        self._date_orders = date_orders
        self._is_sheet = is_sheet
        self._kept = distinct_names(layout.names, layout.kept)
        self._layout = layout
        self._reading = reading
        self._is_text = notation is not None
        self._notation = notation or numbers.Notation()

    def chunk(
        self,
        columns: Mapping[int, pa.Array],
        count: int,
        broken: Mapping[int, InvalidInput] = {},
        indexes: Array | None = None,
    ) -> Chunk:
        """Check `count` rows of the columns that the layout uses. `broken` rows failed already."""
        layout, fed, broken = self._layout, {}, dict(broken)
        for feed in layout.feeds:
            for at in feed.columns:
                fed[at], faults = self._prepare(at, columns[at], feed.spec)
                for row, fault in faults.items():
                    broken.setdefault(row, InvalidInput(fault, feed.spec.name))
        ids = None if layout.id is None else _ids(columns[layout.id])
        kept = {name: decoded(columns[at]) for at, name in self._kept.items()}
        items = self._check(fed, count, broken)
        if layout.parameters is not None:
            items = self._with_parameters(items, decoded(columns[layout.parameters]).to_pylist())
        return Chunk(items, ids, kept, indexes=indexes)

    def _with_parameters(self, items: Items, cells: list[object]) -> Items:
        """Give each item the parameters that its cell holds as JSON, over those of the job."""
        reading, changed = self._reading, Items(items.count, [], items.errors)
        for block in items.blocks:
            alike: dict[str, list[int]] = {}
            for row, index in enumerate(block.indexes):
                alike.setdefault(str(cells[index] or "{}"), []).append(row)
            for text, rows in alike.items():
                indexes = [block.indexes[row] for row in rows]
                try:
                    own = read_parameters(Raw(text.encode()), reading.limits)
                    own = check_parameters(reading.signature, reading.options.parameters | own)
                except (BadRequest, InvalidInput) as error:
                    changed.errors |= dict.fromkeys(
                        indexes, InvalidInput(error.message, error.path)
                    )
                else:
                    tensors = {name: array[rows] for name, array in block.tensors.items()}
                    changed.blocks.append(Block(indexes, tensors, own))
        return changed

    def _prepare(
        self, at: int, column: pa.Array, spec: TensorSpec
    ) -> tuple[pa.Array, dict[int, str]]:
        """Return a column in a form that `_dense` reads, and the fault of each bad cell."""
        column = _with_nulls(column, spec) if self._is_text else _plain(column, spec)
        if spec.datatype == "DATETIME" and types.is_large_string(column.type):
            column = pc.if_else(numbers.absent_cells(column), None, column)
            return dates.as_iso(column, self._date_orders.get(at))
        if not (self._is_sheet and spec.datatype in TEXTS):
            return column, {}
        failed = pc.indices_nonzero(pc.is_in(column, pa.array(_FAILED_FORMULAS))).to_pylist()
        faults = {row: f"the cell holds the error {column[row].as_py()}" for row in failed}
        is_duration = (spec.dtype or "").startswith("timedelta")
        return times.days_as_durations(column) if is_duration else column, faults

    def _check(
        self, columns: Mapping[int, pa.Array], count: int, broken: Mapping[int, InvalidInput]
    ) -> Items:
        signature, parameters = self._reading.signature, self._reading.options.parameters
        read = [(feed, *self._read_feed(feed, columns, count)) for feed in self._layout.feeds]
        odd = np.zeros(count, bool)
        odd[list(broken)] = True
        for _, _, unread in read:
            odd |= unread
        if not odd.any():
            return check_columns(signature, {f.spec.name: v for f, v, _ in read}, count, parameters)

        def one_row(row: int) -> dict[str, object] | InvalidInput:
            try:
                return broken.get(row) or {
                    feed.spec.name: self._read_row(feed, columns, row)
                    if unread[row]
                    else values[row, ...]
                    for feed, values, unread in read
                }
            except InvalidInput as error:
                return error.bare()

        items = Items(count)
        rows = np.flatnonzero(odd).tolist()
        _add(items, check_rows(signature, [*map(one_row, rows)], [parameters] * len(rows)), rows)
        if rows := np.flatnonzero(~odd).tolist():
            plain = {feed.spec.name: values[rows] for feed, values, _ in read}
            _add(items, check_columns(signature, plain, len(rows), parameters), rows)
        return items

    def _read_feed(self, feed: ColumnFeed, columns: Mapping[int, pa.Array], count: int) -> Dense:
        spec, given = feed.spec, [columns[column] for column in feed.columns]
        if feed.spread and all(types.is_large_string(column.type) for column in given):
            # As one array, since Arrow compiles a pattern anew at each call.
            values, unread = self._dense(pa.concat_arrays(given), spec)
            parts = [*zip(values.reshape(-1, count), unread.reshape(-1, count), strict=True)]
        else:
            parts = [self._dense(column, spec) for column in given]
        values, unread = parts[0]
        takes_none = spec.nullable and not spec.shape and spec.datatype not in FLOATS
        if takes_none and values.ndim == 1 and unread.any():
            gaps = given[0].is_null().to_numpy(zero_copy_only=False)
            if types.is_large_string(given[0].type) and spec.datatype not in TEXTS:
                gaps = numbers.absent_cells(given[0])
            values, unread = np.where(gaps, None, values.astype(object)), unread & ~gaps  # type: ignore[call-overload]
        if feed.spread:
            arrays = [array for array, _ in parts]
            try:
                if any(array.ndim > 1 for array in arrays):
                    return _nothing(count)
                # Stacking would make doubles of large integers that stand beside floats.
                if len({array.dtype for array in arrays}) > 1:
                    arrays = [cast(array, spec.datatype) for array in arrays]
            except Misfit:
                return _nothing(count)
            values = np.ascontiguousarray(np.array(arrays).T)
            unread = np.asarray(np.any([mask for _, mask in parts], axis=0))
        return values.reshape(count, *_shape(values.shape[1:], spec)), unread

    def _dense(self, column: pa.Array, spec: TensorSpec) -> Dense:
        kind, count = column.type, len(column)
        if _is_list(kind):
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            if not 0 < lengths.min() == lengths.max():
                return _nothing(count)
            values, unread = self._dense(_plain(column.flatten(), spec), spec)
            unread = np.asarray(unread.reshape(count, -1).any(1))
            return values.reshape(count, -1, *values.shape[1:]), unread
        if types.is_large_string(kind) and spec.datatype not in TEXTS:
            return numbers.read_column(column, spec, self._notation)
        unread = np.zeros(count, bool)
        if column.null_count:
            unread = column.is_null().to_numpy(zero_copy_only=False)
        if types.is_large_string(kind) or types.is_large_binary(kind):
            if spec.datatype not in TEXTS:
                return _nothing(count)
            unread |= _text_is_odd(column.fill_null(""), spec)
        elif not (is_number(kind) or types.is_boolean(kind)):
            return _nothing(count)
        elif column.null_count and types.is_floating(kind) and _takes_nan(spec):
            unread = np.zeros(count, bool)
        elif column.null_count:
            # Otherwise numpy would get floats, with NaN for null.
            column = column.fill_null(pa.array([0]).cast(kind)[0])
        return column.to_numpy(zero_copy_only=False), unread

    def _read_row(self, feed: ColumnFeed, columns: Mapping[int, pa.Array], row: int) -> object:
        spec, names = feed.spec, self._layout.names
        cells = {}
        for column in feed.columns:
            try:
                cells[column] = self._read_cell(columns[column].slice(row, 1), spec)
            except (Misfit, TooLarge) as error:
                place = f"column {names[column][:40]}: " if feed.spread else ""
                raise InvalidInput(f"{place}{error}", spec.name) from None
        empty = [column for column, cell in cells.items() if cell is None]
        if len(empty) == len(cells) and (spec.nullable or not spec.required):
            return None
        if empty and not (spec.nullable and spec.datatype in FLOATS):
            raise InvalidInput(f"column {names[empty[0]][:40]} is empty", spec.name)
        value = [*cells.values()] if feed.spread else cells[feed.columns[0]]
        if isinstance(value, list) and (not feed.spread or len(spec.shape) == 1):
            return value
        array = value if isinstance(value, np.ndarray) else np.array(value, object)
        return array.reshape(_shape(array.shape, spec))

    def _read_cell(self, cell: pa.Array, spec: TensorSpec) -> Any:
        if _is_list(cell.type):
            values, unread = self._dense(cell, spec)
            return cell[0].as_py() if unread[0] else values[0]
        value = cell[0].as_py()
        if not isinstance(value, str):
            return value
        if spec.shape and value.lstrip().startswith("["):
            text = value.strip().encode()
            return json_tensors.read_tensor(text, spec.datatype, self._reading.limits)
        if spec.datatype in TEXTS:
            return value if value or _takes_empty_text(spec) else None
        return numbers.read_cell(value, spec, self._notation)


def date_columns(layout: TableLayout) -> list[int]:
    return [at for feed in layout.feeds if feed.spec.datatype == "DATETIME" for at in feed.columns]


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def decoded(column: pa.Array) -> pa.Array:
    """Return the same values, in a type that every function of Arrow takes."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_string_view(column.type):
        return column.cast(pa.large_string())
    return column.cast(pa.large_binary()) if types.is_binary_view(column.type) else column


def _with_nulls(column: pa.Array, spec: TensorSpec) -> pa.Array:
    """Make nulls of the cells that `pandas.read_csv` would, if the input is text that has gaps."""
    if spec.datatype not in TEXTS or not spec.nullable:
        return column
    gaps = pa.array(NA_VALUES.difference(spec.not_missing, spec.categories), column.type)
    return pc.if_else(pc.is_in(column, gaps), None, column)


def _takes_nan(spec: TensorSpec) -> bool:
    return spec.nullable and spec.datatype in FLOATS and spec.default is None


def _takes_empty_text(spec: TensorSpec) -> bool:
    return spec.required or "" in spec.not_missing


def _plain(column: pa.Array, spec: TensorSpec) -> pa.Array:
    """Cast a column to a type that `_dense` reads. Values that text holds exactly become text."""
    column = decoded(column)
    kind, datatype = column.type, spec.datatype
    if types.is_boolean(kind) and spec.booleans:
        return column.cast(pa.uint8())
    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        # How Hugging Face's data sets hold an image.
        return _plain(pc.struct_field(column, "bytes"), spec)
    if types.is_binary(kind) or types.is_fixed_size_binary(kind):
        return column.cast(pa.large_binary())
    if types.is_temporal(kind):
        return times.as_iso(column) if datatype == "DATETIME" else times.as_text(column)
    if types.is_integer(kind) and (spec.dtype or "").startswith("period"):
        return times.periods_as_text(column, spec)
    whole_as_text = types.is_integer(kind) and (datatype in TEXTS or datatype == "BOOL")
    if whole_as_text or types.is_string(kind) or types.is_decimal(kind):
        return column.cast(pa.large_string())
    return column


def _text_is_odd(column: pa.Array, spec: TensorSpec) -> Array:
    """Return a mask of the text cells that must be read one by one.

    An empty cell leaves an optional input out, and a list in JSON fills one that has a shape.
    """
    odd = np.zeros(len(column), bool)
    if not _takes_empty_text(spec):
        odd |= pc.binary_length(column).to_numpy() == 0
    if spec.shape and math.prod(spec.shape) != 1:
        odd |= pc.starts_with(column, "[").to_numpy(zero_copy_only=False)
    return odd


def _ids(column: pa.Array) -> pa.Array:
    try:
        texts = in_full(decoded(column)).cast(pa.string())
    except pa.ArrowException:
        raise BadRequest(f"the column id must hold text or numbers, not {column.type}") from None
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _shape(found: tuple[int, ...], spec: TensorSpec) -> tuple[int, ...]:
    """Return the input's shape if a cell or a flat list fills it, and otherwise the shape found."""
    wanted = tuple(map(abs, spec.shape))
    fills = len(found) <= 1 and math.prod(found) == math.prod(wanted)
    return wanted if fills and not spec.accepts_shape(found) else found


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _nothing(count: int) -> Dense:
    return np.zeros(count), np.ones(count, bool)


def _add(items: Items, some: Items, rows: list[int]) -> None:
    for block in some.blocks:
        indexes = [rows[index] for index in block.indexes]
        items.blocks.append(Block(indexes, block.tensors, block.parameters))
    items.errors.update({rows[index]: error for index, error in some.errors.items()})
