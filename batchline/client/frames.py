"""Reads the columns and rows of a pandas, polars or Arrow table, without importing its library."""

from collections.abc import Iterator
from datetime import date, time
from typing import Any

import numpy as np

from batchline.core.data import datetimes
from batchline.core.data.tensors import Array
from batchline.core.errors import BadRequest

Column = Array | list[Any]


def is_frame(value: object) -> bool:
    return _is_pandas(value) or is_arrow(value) or hasattr(value, "get_columns")


def is_arrow(value: object) -> bool:
    return hasattr(value, "column_names") and hasattr(value, "schema")


def is_array(value: object) -> bool:
    """Return whether a value is an array, a tensor or a series, with at least one axis."""
    return hasattr(value, "__array__") and bool(getattr(value, "shape", ())) and not is_frame(value)


def is_sparse(value: object) -> bool:
    return hasattr(value, "tocsr")


def dense_rows(matrix: Any) -> Iterator[Array]:
    """Yield the rows of one of scipy's sparse matrices, as vectors."""
    return (row.toarray().ravel() for row in matrix.tocsr())


def rows_of(rows: Any, start: int, stop: int) -> Any:
    """Return some rows of a frame, an array or a list, by their positions."""
    return getattr(rows, "iloc", rows)[start:stop]


def columns_of(frame: Any) -> dict[str, Column]:
    """Return a frame's columns by name. A missing cell is None, or NaN in an array of floats."""
    if _is_pandas(frame):
        pairs = [(str(name), _pandas_column(series)) for name, series in frame.items()]
    elif is_arrow(frame):
        pairs = [(name, frame.column(at).to_pylist()) for at, name in enumerate(frame.column_names)]
    else:
        pairs = [(series.name, _polars_column(series)) for series in frame.get_columns()]
    if len(columns := dict(pairs)) != len(pairs):
        names = [name for name, _ in pairs]
        twice = next(name for name in columns if names.count(name) > 1)
        raise BadRequest("two columns have this name", twice[:256])
    return columns


def cells_of(array: Array) -> Any:
    """Return an array as nested lists, in which dates are text and durations are timedeltas."""
    if array.dtype.kind == "M":
        return _date_texts(array)
    # `tolist` would give nanoseconds as plain integers.
    return (array.astype("m8[us]") if array.dtype.kind == "m" else array).tolist()


def plain_cell(cell: Any) -> Any:
    """Return a date, a time or one of pandas' own values as text or None, and others unchanged."""
    kind = type(cell).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind in ("Timedelta", "Period", "Interval"):
        return str(cell)
    return cell.isoformat() if isinstance(cell, date | time) else cell


def _is_pandas(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _pandas_column(series: Any) -> Column:
    own_dtype = not isinstance(series.dtype, np.dtype)
    if not own_dtype and series.dtype.kind in "biuf":
        return np.asarray(series)
    if not own_dtype and series.dtype.kind == "M":
        return list(_date_texts(np.asarray(series)))
    if hasattr(series.dtype, "tz"):
        clock, utc = series.dt.tz_localize(None), series.dt.tz_convert(None)
        return list(_date_texts(np.asarray(clock), np.asarray(utc)))
    if hasattr(series.dtype, "categories"):
        # Beside a gap, `tolist` would turn integers into floats, even within an interval.
        values = [*series.dtype.categories.tolist(), None]
        return [values[code] for code in series.cat.codes.tolist()]
    missing = np.asarray(series.isna())
    if hasattr(series.dtype, "numpy_dtype") and series.dtype.kind in "biuf" and not missing.any():
        return np.asarray(series, series.dtype.numpy_dtype)
    cells: list[Any] = series.tolist()
    for at in np.flatnonzero(missing).tolist():
        cells[at] = None
    return cells


def _polars_column(series: Any) -> Column:
    kind = series.dtype
    if hasattr(kind, "time_zone"):
        utc = np.asarray(series) if kind.time_zone else None
        return list(_date_texts(np.asarray(series.dt.replace_time_zone(None)), utc))
    # numpy has no integers of 128 bits.
    plain = (
        kind.is_float() or str(kind) == "Boolean" or (kind.is_integer() and "128" not in str(kind))
    )
    if plain and not series.has_nulls():
        return np.asarray(series)
    return list(series.to_list())


def _date_texts(clock: Array, utc: Array | None = None) -> Any:
    texts = datetimes.write(clock, utc)
    texts[np.isnat(clock)] = None
    return texts.tolist()
