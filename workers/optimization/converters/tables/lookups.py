"""Converts an encoder of categories to tables of what it gives for each value.

skl2onnx's encoders take no gaps in text. Asking the encoder itself also covers all its options,
and the imputers before it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from batchline.core.data.tensors import Array, object_array
from workers.optimization.converters.tables.samples import (
    Stays,
    is_frame,
    is_sparse,
    is_table,
    outcome,
    rows_of,
)
from workers.runtimes.tabular.converted.data import cells, numbers
from workers.runtimes.tabular.converted.transformers import (
    MOST_DENSE_COLUMNS,
    THE_VALUE,
    Coding,
    Key,
    Lookup,
)

ENCODERS = ("OneHotEncoder", "OrdinalEncoder", "TargetEncoder")
_UNSEEN_TEXT, _UNSEEN_NUMBER = "a category that no table has", 987654321


def lookup_of(steps: Sequence[Any], data: Any) -> Lookup:
    """Convert imputers and the encoder after them. Each must keep the columns apart."""
    *imputers, encoder = steps
    if not is_table(data) or is_sparse(data) or len(encoder.categories_) != data.shape[1]:
        raise Stays("its columns are not plain")

    def encode(rows: Any) -> Any:
        for step in steps:
            rows = step.transform(rows)
        return rows

    usual = numbers(encode(first := rows_of(data, [0])))[0]
    if len(usual) > MOST_DENSE_COLUMNS:
        raise Stays(f"it makes over {MOST_DENSE_COLUMNS:,} columns")
    markers = [each.missing_values for each in imputers]
    codings, constant = [], usual != 0
    for position, categories in enumerate(encoder.categories_):
        known = _keys(categories, cells(data, position), markers)
        is_text = any(isinstance(key, str) for key in known)
        odd: list[Key] = [None] if is_text else [None, np.inf, -np.inf]
        unseen = _UNSEEN_TEXT if is_text else type(known[0] + 0 if known else 0)(_UNSEEN_NUMBER)
        given = _encoded(encode, first, position, known)
        for key in (*odd, np.nan, unseen):
            given += _encoded(encode, first, position, [key])
        coding, own = _coding([*known, *odd], given, usual, unseen)
        codings.append(coding)
        constant &= ~own
    # A column with one category gives the same for every value that it takes.
    for entry in codings[0].entries:
        entry.update((int(at), float(usual[at])) for at in np.flatnonzero(constant))
    return Lookup(codings, len(usual))


def codes_of(categories: Sequence[Any], unknown_error: str = "") -> Lookup:
    """Return the step that gives a booster a category's code, or else NaN or this error."""
    keys = _keys(categories, (), ())
    if len(keys) != len(categories):
        raise Stays("its categories are not plain")
    entries = [{0: float(code)} for code in (*range(len(keys)), np.nan, np.nan, np.nan)]
    errors = {len(entries) - 1: unknown_error} if unknown_error else {}
    return Lookup([Coding([*keys, None], entries, errors)], 1)


def _keys(categories: Sequence[Any], seen: Sequence[Any], markers: Sequence[Any]) -> list[Any]:
    """Return the categories and the imputers' markers for a gap, as plain values."""
    dates = getattr(categories, "dtype", np.dtype(object)).kind in "mM"
    plain = [v.item() if isinstance(v, np.generic) else v for v in (*categories, *markers)]
    if dates or not all(isinstance(value, Key) for value in plain):
        raise Stays("its categories are neither text nor numbers")
    keys = [value for value in plain if value is not None and value == value]
    if {True, False} <= {isinstance(value, str) for value in keys}:
        # An imputer's constant may be of another kind than the column that it fills.
        texts = any(isinstance(value, str) for value in seen)
        keys = [value for value in keys if isinstance(value, str) == texts]
    flags = [False, True] if any(isinstance(value, bool) for value in keys) else []
    return list(dict.fromkeys([*keys, *flags]))


def _encoded(encode: Any, first: Any, position: int, keys: list[Any]) -> list[Any]:
    """Return the encoder's row or error for each key, in this column of the first row."""
    if not keys:
        return []
    rows = _with_column(rows_of(first, [0] * len(keys)), position, keys)
    given = outcome(encode, rows)
    if not isinstance(given, Exception):
        return list(numbers(given))
    if len(keys) == 1:
        return [given]
    halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
    return [each for half in halves for each in _encoded(encode, first, position, half)]


def _with_column(rows: Any, position: int, keys: list[Any]) -> Any:
    """Put the keys in a column, in its own dtype if that can hold them."""
    values = object_array(keys, [len(keys)])
    if not is_frame(rows):
        fits = rows.dtype == object or (rows.dtype.kind == "f" and None not in keys)
        rows = rows if fits else rows.astype(object if None in keys else np.float64)
        rows[:, position] = values
        return rows
    import pandas

    dtype, column = rows.dtypes.iloc[position], pandas.Series(values, dtype=object)
    if isinstance(dtype, pandas.CategoricalDtype):
        new = [key for key in column.dropna() if key not in dtype.categories]
        dtype = pandas.CategoricalDtype([*dtype.categories, *new], dtype.ordered)
    own = column if dtype == np.dtype(object) else column.infer_objects()
    with suppress(ArithmeticError, TypeError, ValueError):
        cast = column.astype(dtype)
        if cast.isna().equals(column.isna()) and cast.dropna().tolist() == column.dropna().tolist():
            own = cast
    rows[rows.columns[position]] = own
    return rows


def _coding(keys: list[Key], given: list[Any], usual: Array, unseen: Any) -> tuple[Coding, Array]:
    """Return a column's coding, and which of the output's columns depend on it."""
    errors = {at: str(row) for at, row in enumerate(given) if isinstance(row, Exception)}
    if (last := len(given) - 1) in errors:
        errors[last] = errors[last].replace(str(unseen), THE_VALUE)
    table = np.array([usual if at in errors else row for at, row in enumerate(given)])
    own = ((table != usual) & ~(np.isnan(table) & np.isnan(usual))).any(axis=0)
    entries = [
        {int(at): float(row[at]) for at in np.flatnonzero(own & (row != 0))} for row in table
    ]
    return Coding(keys, entries, errors), own
