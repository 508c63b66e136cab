"""Tries a converted step beside the library's own, on a sample of the data that reaches it.

A sample is an array, a sparse matrix or a DataFrame, as the library passes it on.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from msgspec.structs import replace

from workers.runtimes.tabular.converted.data import DataForm, numbers
from workers.runtimes.tabular.converted.transformers import MOST_DENSE_COLUMNS

_ODD_NUMBERS = {"missing": np.nan, "infinite": np.inf, "too_large": 1e39}
_VARIED_ROWS, _FAR_ROWS = 200, 64

Call = Callable[[Any], Any]


class Stays(Exception):
    """A step cannot be converted. The message ends the sentence "It stays, since ..."."""


def is_sparse(data: Any) -> bool:
    return hasattr(data, "tocsr")


def is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 2


def is_table(data: Any) -> bool:
    """Return whether converted steps can take the data's columns."""
    return is_frame(data) or is_sparse(data) or (isinstance(data, np.ndarray) and data.ndim == 2)


def is_wide(data: Any) -> bool:
    return is_sparse(data) and data.shape[1] > MOST_DENSE_COLUMNS


def is_numeric(data: Any) -> bool:
    """Return whether the data is a table of numbers and booleans, with no categories or text."""
    if not is_frame(data):
        return is_table(data) and _holds_numbers(data)
    return all(_holds_numbers(column) for _, column in data.items())


def _holds_numbers(values: Any) -> bool:
    if values.dtype != object:
        return values.dtype.kind in "biuf"
    return all(isinstance(v, int | float | np.number | np.bool_) for v in np.ravel(values))


def require_numbers(data: Any) -> None:
    if not is_numeric(data):
        raise Stays("it does not take only numbers")
    if is_wide(data):
        raise Stays(f"it takes a sparse matrix of over {MOST_DENSE_COLUMNS:,} columns")


def form_of(data: Any) -> DataForm:
    if is_sparse(data):
        kind: Any = "csr_matrix" if type(data).__name__.endswith("matrix") else "csr_array"
        return DataForm(kind, [data.dtype.name])
    if not hasattr(data, "iloc"):
        return DataForm("array", [data.dtype.name])
    frame = data if is_frame(data) else data.to_frame()
    dtypes = [getattr(dtype, "numpy_dtype", dtype).name for dtype in frame.dtypes]
    return DataForm("frame" if is_frame(data) else "series", dtypes, frame.columns.tolist())


def rows_of(data: Any, positions: Any) -> Any:
    if is_frame(data):
        return data.iloc[positions].reset_index(drop=True)
    return (data.tocsr() if is_sparse(data) else data)[positions]


def varied(data: Any) -> Any:
    """Return many rows like these, since a version may have only one example."""
    random = np.random.default_rng(0)
    rows = rows_of(data, np.arange(_VARIED_ROWS) % data.shape[0])

    def scaled(values: Any) -> Any:
        if values.dtype.kind != "f":
            return values
        return (values * random.lognormal(0, 0.3, values.shape)).astype(values.dtype)

    if is_frame(rows):
        return rows.apply(scaled)
    if is_sparse(rows):
        rows.data = scaled(rows.data)
        return rows
    return scaled(rows)


def filled(data: Any, value: float) -> Any:
    """Return one row that has this value in every column of numbers."""
    row = rows_of(data, [0])

    def full(values: Any) -> Any:
        with np.errstate(over="ignore"):
            dtype = np.float32 if values.dtype == np.float32 else np.float64
            return np.full(values.shape, value).astype(dtype)

    if is_frame(row):
        for label, column in list(row.items()):
            row[label] = full(column) if _holds_numbers(column) else column
        return row
    return type(row)(full(row)) if is_sparse(row) else full(row)


def outcome(call: Call, data: Any) -> Any:
    """Return what the call gives for a copy of the data, or the exception that it raises."""
    try:
        return call(deepcopy(data))
    except Exception as error:
        return error


def copy_refusals(step: Any, converted: Call, library: Call, data: Any) -> None:
    """Make a step refuse the gaps, infinities and large numbers that the library refuses."""
    for kind, value in _ODD_NUMBERS.items():
        error = outcome(library, row := filled(data, value))
        if isinstance(error, Exception) and not isinstance(outcome(converted, row), Exception):
            step.refusals = replace(step.refusals, **{kind: str(error) or type(error).__name__})


def require_same(converted: Call, library: Call, data: Any, tolerance: float) -> None:
    """Raise Stays unless both give the same for the sample and for odd rows, or both fail.

    `tolerance` is a share of each row's largest value.
    """
    odd = [filled(data, value) for value in (np.nan, np.inf, 0, -1000)]
    for rows in (data, varied(data), *odd):
        expected, got = outcome(library, rows), outcome(converted, rows)
        failed = isinstance(expected, Exception), isinstance(got, Exception)
        if failed[0] != failed[1]:
            raise Stays("in ONNX it would not refuse the same items")
        if not (failed[0] or same(expected, got, tolerance)):
            raise Stays("in ONNX it would give other numbers")


def require_same_labels(converted: Call, library: Call, data: Any) -> None:
    """Raise Stays unless both give the same labels for rows that lie far out in any direction.

    There several probabilities round to 0 or 1. A library that picks by scores still tells them
    apart, and skl2onnx may pick by the probabilities.
    """
    random = np.random.default_rng(0)
    sizes = np.nan_to_num(np.abs(numbers(data)), posinf=0).max(axis=0, initial=1)
    far = random.normal(0, 1, (_FAR_ROWS, len(sizes))) * np.geomspace([10], [1e6], _FAR_ROWS)
    form = form_of(data)
    form = replace(form, dtypes=[d if d == "float32" else "float64" for d in form.dtypes])
    expected, got = (outcome(call, form.restore(far * sizes)) for call in (library, converted))
    answered = isinstance(expected, dict) and isinstance(got, dict) and "label" in expected
    if answered and expected["label"].tolist() != got["label"].tolist():
        raise Stays("in ONNX it would pick other labels where probabilities tie")


def same(expected: Any, got: Any, tolerance: float) -> bool:
    """Compare two tables of numbers, or two dicts of outputs."""
    if not isinstance(expected, dict):
        expected, got = {"": numbers(expected)}, {"": numbers(got)}
    for name, own in expected.items():
        if name not in got or own.shape != got[name].shape:
            return False
        if own.dtype.kind != "f":
            if own.tolist() != got[name].tolist():
                return False
            continue
        own, other = own.reshape(len(own), -1), got[name].reshape(len(own), -1)
        sizes = np.where(np.isfinite(own), np.abs(own), 0).max(axis=1, keepdims=True, initial=0.1)
        with np.errstate(invalid="ignore"):
            near = np.abs(own - other) <= tolerance * sizes
        if not (near | (own == other) | (np.isnan(own) & np.isnan(other))).all():
            return False
    return True
