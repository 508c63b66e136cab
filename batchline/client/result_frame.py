"""Lays results out as a pandas frame, with a row for each item."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from batchline.core.data.tensors import DTYPES, Array

ERROR = "error"


def result_frame(
    outputs: Sequence[Mapping[str, Any]],
    errors: Sequence[str | None],
    columns: Mapping[str, Sequence[str]],
    index: Any,
) -> Any:
    """Return a frame of each item's outputs and error. `columns` names the outputs' elements."""
    table = {}
    for name in {**columns, **dict.fromkeys(name for item in outputs for name in item)}:
        given = np.array([name in item for item in outputs])
        # An item without this output takes the row -1, which pandas fills as missing.
        rows = np.where(given, np.cumsum(given) - 1, -1)
        values = [item[name] for item in outputs if name in item]
        for label, column in _spread(name, values, columns.get(name, ())):
            while label in table or label == ERROR:
                label = f"output.{label}"
            table[label] = _placed(column, rows)
    table[ERROR] = pd.array(errors, dtype="string")
    return pd.DataFrame(table, index=index)


def _spread(name: str, values: list[Any], elements: Sequence[str]) -> list[tuple[str, Array]]:
    """Return a column for each named element of an output, or one column that holds it whole."""
    if elements:
        stacked = np.array(values).reshape(len(values), len(elements))
        if stacked.dtype.kind == "U" and _has_floats(values):
            stacked = stacked.astype(float)
        return [(f"{name}_{element}", stacked[:, at]) for at, element in enumerate(elements)]
    if float in map(type, values):
        return [(name, np.array(values, float))]
    if not any(isinstance(value, np.ndarray | list | str | bytes) for value in values):
        return [(name, np.array(values))]
    return [(name, np.fromiter(values, object, len(values)))]


def _has_floats(values: list[Any]) -> bool:
    """Return whether JSON's values are numbers, among which NaN and infinities come as text."""
    return float in map(type, np.array(values, object).flat)


def _placed(column: Array, rows: Array) -> Any:
    if column.dtype in (DTYPES["FP16"], DTYPES["BF16"]):
        column = column.astype(np.float32)
    if len(column) == len(rows):
        return column
    # With numpy's own types, a gap would make floats of integers and objects of booleans.
    held = pd.array(column) if column.dtype.kind in "biu" else column
    return pd.api.extensions.take(held, rows, allow_fill=True)
