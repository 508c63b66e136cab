"""Makes items of inputs from a caller who does not know the signature.

Such inputs may be one item, a stack of items, or a table.
"""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np

from batchline.codecs.files.table_layout import ColumnFeed, TableHeader, lay_out
from batchline.codecs.tensors.binding import check_first_axis
from batchline.core.data.checks import check_columns, check_rows
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import NUMERIC_DATATYPES, Array, object_array
from batchline.core.errors import BadRequest
from batchline.core.versions import Version

_SINGLE = frozenset({str, int, float, Decimal, bool, type(None)})


def bind_whole(
    version: Version, inputs: Mapping[str, Any], table: bool, parameters: Parameters, limits: Limits
) -> Items:
    """Return the checked items that these arrays or nested values hold.

    Values of the signature's rank are one item, and one more axis counts items. In a `table` the
    first axis always counts them.
    """
    signature = version.signature
    given = {name: value for name, value in inputs.items() if value is not None}
    extra = {_rank(given[s.name]) - len(s.shape) for s in signature.inputs if s.name in given}
    known = signature.input_names.issuperset(inputs)
    if not table and (extra != {1} or version.whole_tensors or not known):
        return check_rows(signature, [inputs], [parameters])
    lengths = {name: len(value) if _rank(value) else 0 for name, value in given.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{length} in {name}" for name, length in lengths.items())
        raise BadRequest(f"expected a row an item in every input, got {listed}")
    count = max(lengths.values(), default=0)
    limits.check_items(count)
    check_first_axis(version, count)
    columns = {name: _as_column(value) for name, value in given.items()}
    if all(isinstance(column, np.ndarray) for column in columns.values()):
        return check_columns(signature, columns, count, parameters)
    rows = [{name: value[at] for name, value in given.items()} for at in range(count)]
    return check_rows(signature, rows, [parameters] * count)


def inputs_of_table(
    signature: Signature, cells: Mapping[str, Any], columns: Sequence[str]
) -> Mapping[str, Any]:
    """Turn a table's columns into inputs, by the rules for a file's. Others are dropped.

    `columns` names those that fill the one vector input, in the model's order.
    """
    if not columns and signature.input_names.issuperset(cells):
        return cells
    names, values = list(cells), list(cells.values())
    table = TableHeader(names, [float(_holds_numbers(each)) for each in values], is_file=False)
    layout = lay_out(signature, table, columns)
    return {
        feed.spec.name: _stacked(feed, names, values) if feed.spread else values[feed.columns[0]]
        for feed in layout.feeds
    }


def _as_column(value: Any) -> Any:
    """Return a list of single values as an array of them, and anything else as it is."""
    if isinstance(value, list) and {*map(type, value)} <= _SINGLE:
        return object_array(value, [len(value)])
    return value


def _holds_numbers(column: object) -> bool:
    if isinstance(column, np.ndarray):
        return column.ndim == 1 and column.dtype in NUMERIC_DATATYPES
    return isinstance(column, list) and all(isinstance(cell, Number | None) for cell in column)


def _stacked(feed: ColumnFeed, names: Sequence[str], values: Sequence[Any]) -> Array:
    arrays = []
    for at in feed.columns:
        column = values[at]
        if _rank(column) != 1 or len(column) != len(values[feed.columns[0]]):
            raise BadRequest("expected one value for each row", names[at][:256])
        arrays.append(object_array(column, [len(column)]) if isinstance(column, list) else column)
    # numpy would make floats of large integers that stand beside floats, and numbers of booleans.
    if len({array.dtype.kind for array in arrays}) > 1:
        arrays = [array.astype(object) for array in arrays]
    stacked = np.stack(arrays, axis=1)
    return stacked if len(feed.spec.shape) == 1 else stacked.reshape(len(stacked), *feed.spec.shape)


def _rank(value: object) -> int:
    rank = 0
    while isinstance(value, list):
        rank, value = rank + 1, value[0] if value else None
    return rank + (value.ndim if isinstance(value, np.ndarray) else 0)
