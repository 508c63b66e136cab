"""Takes an example apart into its columns, with the dtypes that its library gives them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchline.client.example.columns import Column, make_column
from batchline.client.example.tables import library_of, names_taken
from batchline.client.frames import columns_of, is_frame
from batchline.core.data.checks import listed
from batchline.core.data.columns import check_width
from batchline.core.data.tensors import NUMERIC_DATATYPES
from batchline.core.errors import BadRequest

# The name of an example's one column that has none. Several are x0, x1 and so on.
UNNAMED = "x"
_UNITS = {"Datetime": "datetime64", "Duration": "timedelta64"}


@dataclass(frozen=True)
class ExampleColumns:
    """An example's columns. `named` and `guessed` are as in `TrainingSample`."""

    columns: list[Column]
    named: bool = True
    guessed: bool = False


def read_columns(
    rows: Any, recorded: Collection[str] = (), unread: Collection[str] = ()
) -> ExampleColumns:
    """Return the columns of what `as_rows` gave.

    If the model has `recorded` the names of its columns, no other is read, nor are those that it
    leaves `unread`.
    """

    def wanted(labels: Collection[Any]) -> list[Any]:
        check_width(len(labels))
        names = names_taken([*map(str, labels)], recorded).difference(unread)
        if not names:
            takes = f"the model takes {listed(recorded)}, and " if recorded else ""
            raise BadRequest(f"{takes}its columns are {listed(labels)}", "example")
        return [label for label in dict.fromkeys(labels) if str(label) in names]

    if hasattr(rows, "to_frame") and not is_frame(rows):
        named = isinstance(rows.name, str) and bool(rows.name)
        return ExampleColumns(_of_frame(rows.to_frame(name=rows.name if named else UNNAMED)), named)
    if is_frame(rows):
        return ExampleColumns(_of_frame(rows[wanted(list(rows.columns))]))
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        rows = {name: rows[name] for name in rows.dtype.names}
    if isinstance(rows, Mapping):
        columns = [_of_values(str(name), rows[name]) for name in wanted(rows)]
        return ExampleColumns(columns, guessed=any(isinstance(v, list) for v in rows.values()))
    if isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows):
        names = wanted(dict.fromkeys(name for row in rows for name in row))
        columns = [make_column(str(name), [row.get(name) for row in rows]) for name in names]
        return ExampleColumns(columns, guessed=True)
    if _mixes_types(rows):
        check_width(len(rows[0]))
        by_position = enumerate(zip(*rows, strict=True))
        columns = [make_column(f"{UNNAMED}{at}", list(cells)) for at, cells in by_position]
        return ExampleColumns(columns, named=False, guessed=True)
    return ExampleColumns([_of_values(UNNAMED, rows)], named=False, guessed=isinstance(rows, list))


def _mixes_types(rows: Any) -> bool:
    """Return whether these are the rows of a table that has more than numbers in it."""
    if not (isinstance(rows, list) or getattr(rows, "dtype", None) == np.dtype(object)):
        return False
    if not all(
        isinstance(row, list | tuple | np.ndarray) and np.shape(row[:1]) == (1,) for row in rows
    ):
        return False
    numbers = (int, float, np.number, type(None))
    same_width = len(set(map(len, rows))) == 1
    return same_width and not all(isinstance(cell, numbers) for row in rows for cell in row)


def _of_values(name: str, values: Any) -> Column:
    library = library_of(values)
    if hasattr(values, "to_frame"):
        return _of_frame(values.to_frame(name=name))[0]
    if library == "scipy":
        values = values.toarray()
    elif library == "torch":
        values = values.detach().cpu()
        values = values.float() if "bfloat" in str(values.dtype) else values
    return make_column(name, values if isinstance(values, list) else np.asarray(values))


def _of_frame(frame: Any) -> list[Column]:
    cells = columns_of(frame)
    if library_of(frame) == "polars":
        known = [_known_to_polars(series) for series in frame.get_columns()]
    else:
        known = [_known_to_pandas(series) for _, series in frame.items()]
    return [
        make_column(name, cells[name], **facts) for name, facts in zip(cells, known, strict=True)
    ]


def _known_to_pandas(series: Any) -> dict[str, Any]:
    """Return the fields of a column's spec that its dtype decides."""
    dtype = series.dtype
    if str(dtype) == "category":
        (inner,) = _of_frame(dtype.categories.to_frame(name=str(series.name)))
        return {
            "datatype": inner.spec.datatype,
            "zone": inner.spec.zone,
            "dtype": "category",
            "categories": tuple(inner.values.tolist()),
            "ordered": bool(dtype.ordered),
            "categories_dtype": inner.spec.dtype,
        }
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    known: dict[str, Any] = {"dtype": str(dtype)}
    if zone := getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None):
        unit = getattr(dtype, "pyarrow_dtype", dtype).unit
        return {"datatype": "DATETIME", "dtype": f"datetime64[{unit}]", "zone": _zone_name(zone)}
    if dtype.kind == "M":
        known["datatype"] = "DATETIME"
    elif dtype.kind in "biuf":
        known["datatype"] = NUMERIC_DATATYPES[plain]
        # A sparse column is served dense.
        known["dtype"] = str(getattr(dtype, "subtype", dtype))
    elif str(dtype) != "object":
        known |= {"datatype": "STRING"} if dtype.kind == "m" or "str" in str(dtype)[:6] else {}
    elif len(gaps := series[series.isna()]):
        known["none_is_missing"] = all(gap is None for gap in gaps)
    return known


def _known_to_polars(series: Any) -> dict[str, Any]:
    """Return the fields of a column's spec, as they would be once it was converted to pandas."""
    dtype = series.dtype
    kind = str(dtype.base_type())
    if kind in ("Categorical", "Enum"):
        values = dtype.categories if kind == "Enum" else series.drop_nulls().unique().sort()
        listing = {"categories": tuple(values.to_list()), "ordered": kind == "Enum"}
        return {"datatype": "STRING", "dtype": "category", **listing}
    if kind in _UNITS:
        known = {"dtype": f"{_UNITS[kind]}[{dtype.time_unit}]"}
        if kind == "Duration":
            return {"datatype": "STRING", **known}
        return {"datatype": "DATETIME", "zone": dtype.time_zone, **known}
    if kind == "Date":
        return {"datatype": "DATETIME", "dtype": "datetime64[ms]"}
    if kind == "String":
        return {"datatype": "STRING", "dtype": "object", "none_is_missing": series.has_nulls()}
    if kind == "Boolean":
        return {"datatype": "BOOL", "dtype": "object" if series.has_nulls() else "bool"}
    if dtype.is_integer() or dtype.is_float():
        name = "float64" if dtype.is_integer() and series.has_nulls() else kind.lower()
        return {"datatype": NUMERIC_DATATYPES[np.dtype(name)], "dtype": name}
    return {}


def _zone_name(zone: Any) -> str:
    """Name a zone of zoneinfo, pytz or dateutil, or else give its offset."""
    if isinstance(zone, str):
        return zone
    file = str(getattr(zone, "_filename", "")).rpartition("zoneinfo/")[2]
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None) or file:
        return str(name)
    minutes = round(zone.utcoffset(None).total_seconds() / 60)
    sign, (hours, rest) = "-" if minutes < 0 else "+", divmod(abs(minutes), 60)
    return f"{sign}{hours:02}:{rest:02}" if minutes else "UTC"
