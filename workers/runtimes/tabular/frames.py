"""Builds the DataFrame that a table model takes, with the dtypes that its columns had in training.

A missing cell is NaN, `NaT`, a masked element, or an input that the whole batch lacks.
"""

import datetime
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pandas

from batchline.core.data import datetimes
from batchline.core.data.items import alike_rows
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import DTYPES, FLOATS, TEXTS, Array, Tensors, object_array
from batchline.core.data.values import to_array
from batchline.core.errors import InvalidConfig, InvalidInput
from workers.runtimes.tabular.features import count_rows, split_gaps

# `str` since pandas 3, and `object` before.
_TEXT = pandas.Series(["a"]).dtype
_UNIT = re.compile(r"\[(s|ms|us|ns)\b")
_USUAL_UNIT = np.datetime_data(pandas.to_datetime(["2024-03-01"]).dtype)[0]
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_FIRST_DAY, _LAST_DAY = np.datetime64("1677-09-23"), np.datetime64("2262-04-10")
# The dtypes that their columns' values give, with no cast.
_BY_VALUES = re.compile(r"(date|date32|datetime64|timestamp|time|interval)(\[.*)?")
_INTERVAL = re.compile(r"([(\[])(.+), (.+)([)\]])")
_CLOSED = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}
# pandas would take a bare number for nanoseconds, and ISO 8601's months for minutes.
_NO_DURATION = re.compile(r"[-+\d.\s]*|-?P[^T]*[YM].*")


class Frames:
    """Turns batches of a model's inputs into frames. `specs` describe the inputs."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = {spec.model_name: spec for spec in specs}
        self._categories = {}
        for name, spec in self.specs.items():
            try:
                if spec.zone:
                    pandas.Timestamp(0, tz=spec.zone)
                _dtype(spec.dtype)
                if spec.categorical:
                    own = spec.datatype in FLOATS and spec.categories
                    known = np.array(own) if own else to_array(spec.categories, spec.datatype)
                    self._categories[name] = _index(spec, known)
            except (InvalidInput, LookupError, TypeError, ValueError) as error:
                problem = f"pandas cannot make the column {spec.name}: {error}"
                raise InvalidConfig(problem, "signature.inputs") from error

    def frame(self, inputs: Tensors, names: Sequence[str], labels: Sequence[Any] = ()) -> Any:
        """Return a frame of these inputs. Its columns go by `labels`, if there are any."""
        rows = count_rows(inputs)
        columns = (self.column(name, inputs.get(name), rows) for name in names)
        return pandas.DataFrame(dict(zip(labels or names, columns, strict=True)))

    def column(self, name: str, cells: Array | None, rows: int) -> Any:
        """Return one column. A new category comes after those of training."""
        spec = self.specs.get(name) or TensorSpec(name, "FP64", ())
        if cells is None:
            cells = np.ma.MaskedArray(np.zeros(rows, DTYPES[spec.datatype]), True)
        if cells.ndim > 1:
            return list(cells)
        if not spec.categorical:
            return _column(spec, spec.dtype, *split_gaps(cells))
        values, gaps = split_gaps(cells)
        gaps = gaps | (values == datetimes.NAT if spec.datatype == "DATETIME" else values != values)
        which, distinct = pandas.factorize(values[~gaps])
        known, seen = self._categories[name], _index(spec, distinct)
        if len(new := seen[~_exact(seen).isin(_exact(known))].unique()):
            known = known.append(new) if len(known) else new
        codes = np.full(len(values), -1)
        codes[~gaps] = _exact(known).get_indexer(_exact(seen))[which]
        return pandas.Categorical.from_codes(codes, known, spec.ordered)

    def new_categories(self, frame: Any, names: Sequence[str]) -> list[str]:
        """Return the inputs for which a frame of `names` has categories that training did not."""
        return [
            name
            for name, dtype in zip(names, frame.dtypes, strict=True)
            if name in self._categories and len(dtype.categories) > len(self._categories[name])
        ]

    def in_groups(
        self, call: Callable[[Tensors], Mapping[str, Any]], inputs: Tensors
    ) -> Mapping[str, Any]:
        """Return what `call` gives for a batch, calling it apart for rows that need other dtypes.

        A gap turns a column of integers into floats, a large one widens it, and a column has only
        one zone. None of that may change the answers for the rest of the batch.
        """
        keys = [key for name, cells in inputs.items() for key in self._keys(name, cells)]
        if not keys or len(groups := alike_rows(keys)) == 1:
            return call(inputs)
        parts = [call({name: cells[rows] for name, cells in inputs.items()}) for rows in groups]
        order = np.argsort(np.concatenate(groups))
        return {name: _joined([part[name] for part in parts], order) for name in parts[0]}

    def _keys(self, name: str, cells: Array) -> list[Array]:
        spec = self.specs.get(name)
        if spec is None or spec.categorical or cells.ndim != 1:
            return []
        if spec.datatype == "DATETIME" and not spec.dtype:
            parts = datetimes.take_apart(cells.tolist())
            offsets = [] if spec.zone else [np.nan_to_num(parts.offset, nan=0.5)]
            return [*offsets, parts.nanoseconds % 1000 > 0]
        dtype = _dtype(spec.dtype) or cells.dtype
        changes = isinstance(dtype, np.dtype) and dtype.kind in "biu"
        values, gaps = split_gaps(cells)
        keys = [gaps] if changes and gaps.any() else []
        return [*keys, large] if (large := _too_large(values, dtype)).any() else keys


def _too_large(values: Array, dtype: Any) -> Array:
    """Return which integers do not fit the dtype that training's happened to fit."""
    plain = getattr(dtype, "numpy_dtype", dtype)
    if plain is None or values.dtype.kind not in "iu" or plain.kind not in "iu":
        return np.zeros(len(values), bool)
    return np.asarray(values.astype(plain) != values)


def _joined(parts: Sequence[Any], order: Array) -> Any:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)[order]
    rows = [row for part in parts for row in part]
    return [rows[position] for position in order]


def _exact(categories: Any) -> Any:
    """Return an index that finds equal values. One of intervals would look inside them."""
    return categories.astype(object) if isinstance(categories, pandas.IntervalIndex) else categories


@cache
def _dtype(name: str | None) -> Any:
    """Return the dtype of this name, or None if the values must show it."""
    if name is None or _BY_VALUES.fullmatch(name):
        return None
    if name == "str":
        return _TEXT
    # Without pyarrow, such columns are those of numpy, which the proof of the answers then checks.
    with suppress(ImportError):
        return pandas.api.types.pandas_dtype(name)
    return None


def _index(spec: TensorSpec, values: Array) -> Any:
    """Convert some of a categorical column's values to what its categories were."""
    return pandas.Index(_column(spec, spec.categories_dtype, values, np.zeros(len(values), bool)))


def _column(spec: TensorSpec, name: str | None, values: Array, gaps: Array) -> Any:
    """Convert values to the dtype of this `name`."""
    if spec.datatype == "DATETIME":
        return _datetimes(spec, name, np.where(gaps, datetimes.NAT, values))
    dtype, kind = _dtype(name), (name or "").partition("[")[0]
    if spec.datatype == "STRING" and kind in _PARSERS:
        return _parsed(spec, kind, dtype, values, gaps)
    if spec.datatype in TEXTS or dtype == np.dtype(object):
        if spec.datatype in FLOATS:
            gaps = gaps | np.isnan(values)
        cells = values.astype(object)
        cells[gaps] = None if spec.none_is_missing else np.nan
        usual = _TEXT if spec.datatype == "STRING" and not spec.none_is_missing else object
        return pandas.Series(cells, dtype=dtype or usual)
    if _too_large(values, dtype).any():
        dtype = values.dtype if isinstance(dtype, np.dtype) else pandas.array(values).dtype
    if isinstance(dtype, pandas.api.extensions.ExtensionDtype):
        column = pandas.array(values, dtype)
        column[gaps | (values != values)] = None
        return column
    if gaps.any():
        values = np.where(gaps, np.nan, values)
    # Floats that were integers stay floats, which hold their gaps and fractions.
    fits = dtype is not None and (dtype.kind == "f" or values.dtype.kind != "f")
    return values.astype(dtype, copy=False) if fits else values


def _datetimes(spec: TensorSpec, name: str | None, texts: Array) -> Any:
    clock, nanoseconds, offset = datetimes.take_apart(texts.tolist())
    if name == "date" or (name or "").startswith("date32"):
        return pandas.Series(clock.astype("datetime64[D]").astype(object), dtype=object)
    if stated := _UNIT.search(name or ""):
        unit = stated[1]
    else:
        unit = "ns" if (nanoseconds % 1000).any() else _USUAL_UNIT
    if unit == "ns" and ((clock < _FIRST_DAY) | (clock > _LAST_DAY)).any():
        raise InvalidInput(f"the model takes times from {_FIRST_DAY} to {_LAST_DAY}", spec.name)
    clock = clock + (nanoseconds // _NANOSECONDS[unit]).astype(f"timedelta64[{unit}]")
    aware, zone = ~np.isnan(offset), spec.zone
    if not zone and (name or not aware.any()):
        return clock
    utc = clock - np.nan_to_num(offset).astype("timedelta64[s]")
    if zone and (local := ~aware & ~np.isnat(clock)).any():
        placed = pandas.DatetimeIndex(clock[local]).tz_localize(
            zone, ambiguous="NaT", nonexistent="NaT"
        )
        if placed.hasnans:
            problem = f"the clocks change at this time in {zone}; give its offset"
            raise InvalidInput(problem, spec.name)
        utc[local] = placed.tz_convert(None).to_numpy()
    # With no zone on record, the model gets the caller's. `in_groups` keeps others apart.
    own = zone or datetime.timezone(datetime.timedelta(seconds=offset[aware][0]))
    return pandas.DatetimeIndex(utc).tz_localize("UTC").tz_convert(own)


def _parsed(spec: TensorSpec, kind: str, dtype: Any, texts: Array, gaps: Array) -> Any:
    """Convert text that stands for durations, times of day, periods or intervals."""
    parse, expected = _PARSERS[kind]
    which, distinct = pandas.factorize(np.where(gaps | (texts == datetimes.NAT), np.nan, texts))
    try:
        parsed = pandas.Series(parse(distinct), dtype=dtype)
    except (OverflowError, TypeError, ValueError):
        raise InvalidInput(f"expected {expected}", spec.name) from None
    return parsed.reindex(which).reset_index(drop=True)


def _durations(texts: Array) -> Any:
    if any(map(_NO_DURATION.fullmatch, texts)):
        raise ValueError("no unit of a fixed length")
    return pandas.to_timedelta(texts)


def _times(texts: Array) -> Array:
    return object_array([datetime.time.fromisoformat(text) for text in texts], [len(texts)])


def _intervals(texts: Array) -> Any:
    return [_interval(text) for text in texts]


def _interval(text: str) -> Any:
    if not (match := _INTERVAL.fullmatch(text)):
        raise ValueError("no interval")
    ends = (int(end) if end.lstrip("-").isdecimal() else float(end) for end in match.group(2, 3))
    return pandas.Interval(*ends, closed=_CLOSED[match[1] + match[4]])


_DURATIONS = _durations, "a duration, such as P1DT2H30M or 1 days 02:30:00"
# By the start of a dtype's name: what reads its values from text, and what a message expects.
_PARSERS: dict[str, tuple[Callable[[Array], Any], str]] = {
    "timedelta64": _DURATIONS,
    "duration": _DURATIONS,
    "time": (_times, "a time of day, such as 14:30:00"),
    "period": (list, "a period, such as 2024-03"),
    "interval": (_intervals, "an interval, such as (0, 10]"),
}
