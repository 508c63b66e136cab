"""Works out what one column of an example holds. Every way of giving an example ends here."""

import datetime
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, cast
from uuid import UUID

import numpy as np
from msgspec.structs import replace

from batchline.client.frames import cells_of, plain_cell
from batchline.core.data import datetimes
from batchline.core.data.columns import NA_VALUES
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import (
    DTYPES,
    NUMERIC_DATATYPES,
    TEXTS,
    Array,
    Datatype,
    Misfit,
    object_array,
)
from batchline.core.data.values import to_array, to_plain
from batchline.core.errors import BadRequest

# The datatype of a Python value, and its dtype where a column of such values needs one.
_KINDS: tuple[tuple[Any, Datatype, str | None], ...] = (
    (bool | np.bool_, "BOOL", None),
    (int | np.integer, "INT64", None),
    (float | np.floating | Decimal, "FP64", None),
    (str | UUID, "STRING", None),
    (bytes, "BYTES", None),
    (datetime.datetime | np.datetime64, "DATETIME", None),
    (datetime.date, "DATETIME", "date"),
    (datetime.time, "STRING", "time"),
    (datetime.timedelta, "STRING", None),
)


@dataclass(frozen=True)
class Column:
    """One column of an example. The first axis of each array counts the rows."""

    spec: TensorSpec
    # What stands at a missing value means nothing. Cells of different shapes are objects.
    values: Array
    missing: Array
    # How a file spelled the cells, if they were read as something other than text.
    spelled: Sequence[str | None] = ()

    def cell(self, position: int) -> Any:
        """Return one cell as plain JSON, or None if it is missing."""
        if self.missing[position]:
            return None
        ragged = -1 in self.spec.shape
        return to_plain(self.values[position] if ragged else self.values[position, ...])

    @cached_property
    def counts(self) -> Counter[Any]:
        """Count the values of a column of scalars."""
        return Counter(self.values[~self.missing].tolist())

    @property
    def measure(self) -> Literal["value", "length", "time"] | None:
        """Say what `measures` holds."""
        spec = self.spec
        if -1 in spec.shape or (spec.datatype in ("STRING", "BYTES") and not spec.shape):
            return "length"
        if spec.datatype in TEXTS:
            return None if spec.shape else "time"
        return "value"

    @cached_property
    def measures(self) -> Array | None:
        """Return the numbers by which the cells are ranked and summarized, NaN where missing."""
        if self.measure is None:
            return None
        cells = self.values[~self.missing]
        if self.measure == "length":
            cells = np.array([len(cell) for cell in cells])
        elif self.measure == "time" and len(cells):
            parts = datetimes.take_apart(cells.tolist())
            cells = parts.clock.astype(np.int64) - np.nan_to_num(parts.offset)
        measures = np.full((len(self.missing), *cells.shape[1:]), np.nan)
        measures[~self.missing] = cells
        return measures


def make_column(name: str, cells: Array | list[Any], **known: Any) -> Column:
    """Describe a column from its cells, and from the fields of its spec that are `known`."""
    try:
        if isinstance(cells, np.ndarray) and cells.dtype in NUMERIC_DATATYPES:
            missing = cells != cells if cells.ndim == 1 else np.zeros(len(cells), bool)
            datatype = cast(Datatype, NUMERIC_DATATYPES[cells.dtype])
            column = Column(TensorSpec(name, datatype, cells.shape[1:]), cells, missing)
        else:
            if isinstance(cells, np.ndarray) and cells.dtype.kind == "M":
                known = {"datatype": "DATETIME"} | known
            listed = cells_of(cells) if isinstance(cells, np.ndarray) else cells
            column = _from_objects(name, listed, known.get("datatype"))
        spec = column.spec
        if spec.shape:
            return column
        if column.missing.all() and known.get("dtype") in ("object", "float64"):
            # pandas gives these to any empty column, so they say nothing of the training data.
            known = known | {"dtype": None}
        if spec.datatype == "STRING":
            # Namibia's NA must not be taken for a gap. Only in a CSV may it have been one.
            texts = NA_VALUES if known.get("dtype", True) else ()
            known["not_missing"] = tuple(sorted(text for text in texts if text in column.counts))
        # Python's dates and times have no dtype of their own in pandas.
        own = {"dtype": spec.dtype} if spec.dtype and known.get("dtype") == "object" else {}
        return Column(replace(spec, **known | own), column.values, column.missing)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadRequest(str(error), f"example, column {name[:80]!r}") from None


def _from_objects(name: str, cells: list[Any], datatype: Datatype | None) -> Column:
    missing = np.array([_is_missing(cell) for cell in cells], bool)
    present = [cell for cell, gap in zip(cells, missing, strict=True) if not gap]
    shape: tuple[int, ...] = ()
    if present and all(map(_is_nested, present)):
        arrays = [_as_array(cell) for cell in present]
        if len({array.ndim for array in arrays}) > 1:
            raise Misfit("its cells differ in their number of axes")
        axes = zip(*(array.shape for array in arrays), strict=True)
        shape = tuple(lengths[0] if len(set(lengths)) == 1 else -1 for lengths in axes)
        flat = np.concatenate([array.ravel() for array in arrays if array.size] or [np.empty(0)])
        elements = make_column(name, flat)
        datatype, dtype = elements.spec.datatype, None
        if elements.missing.any() and datatype not in TEXTS:
            datatype, flat = "FP64", cast(Array, elements.measures)
        else:
            flat = elements.values
        if -1 in shape:
            parts = np.split(flat, np.cumsum([array.size for array in arrays])[:-1])
            found = np.empty(len(arrays), object)
            for at, (part, array) in enumerate(zip(parts, arrays, strict=True)):
                found[at] = part.reshape(array.shape)
        else:
            found = flat.reshape(len(arrays), *shape)
    else:
        datatype, dtype = (datatype, None) if datatype else _kind_of(present)
        found = _converted(present, datatype)
    values = np.full(
        (len(cells), *found.shape[1:]), None if found.dtype == object else 0, found.dtype
    )
    values[~missing] = found
    return Column(TensorSpec(name, datatype, shape, dtype=dtype), values, missing)


def _converted(cells: list[Any], datatype: Datatype) -> Array:
    if datatype == "STRING":
        return object_array([str(plain_cell(cell)) for cell in cells], [len(cells)])
    return to_array(cells, datatype) if datatype in TEXTS else np.array(cells, DTYPES[datatype])


def _kind_of(cells: list[Any]) -> tuple[Datatype, str | None]:
    """Return the datatype that holds all these values, with their dtype if they need one."""
    types = sorted(set(map(type, cells)), key=str)
    kinds = {_kind_of_type(each) for each in types}
    datatypes = {datatype for datatype, _ in kinds}
    if len(kinds) == 1:
        return kinds.pop()
    if datatypes <= {"BOOL", "INT64", "FP64"}:
        return "FP64", None
    if len(datatypes) == 1:
        return datatypes.pop(), None
    mixed = " and ".join(each.__name__ for each in types)
    raise Misfit(
        f"it mixes {mixed}; give it one type, or leave it out if the model does not use it"
    )


def _kind_of_type(kind: type) -> tuple[Datatype, str | None]:
    for types, datatype, dtype in _KINDS:
        if issubclass(kind, types):
            return datatype, dtype
    if kind.__name__ in ("Period", "Interval"):
        return "STRING", None
    raise Misfit(f"a {kind.__name__} cannot be sent; leave it out if the model does not use it")


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating | np.datetime64 | Decimal):
        return bool(cell != cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def _is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or bool(getattr(cell, "shape", ()))


def _as_array(cell: Any) -> Array:
    return np.array(cell, object) if isinstance(cell, list | tuple) else np.asarray(cell)
