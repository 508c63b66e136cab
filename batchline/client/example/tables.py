"""Counts and selects the rows of an example, in whatever type the caller holds it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchline.client.frames import is_arrow
from batchline.core.data.columns import folded
from batchline.core.errors import BadRequest

_KINDS = "a DataFrame, a Series, an array, a dict of arrays or a list"


def library_of(value: object) -> str:
    """Name the package that a value's class, or one of its bases, comes from."""
    packages = [kind.__module__.partition(".")[0] for kind in type(value).__mro__]
    known = ("pandas", "polars", "scipy", "torch")
    return next((name for name in packages if name in known), packages[0])


def as_rows(example: Any) -> Any:
    """Return the example in a form whose rows can be counted and taken. Raise if it has none."""
    library = library_of(example)
    if isinstance(example, Mapping):
        if any(isinstance(v, str | bytes) or not hasattr(v, "__len__") for v in example.values()):
            return [dict(example)]
        example = {name: as_rows(values) for name, values in example.items()}
        if len({count_rows(values) for values in example.values()}) > 1:
            raise BadRequest("the arrays in the dict differ in their number of rows", "example")
    elif library == "scipy":
        example = example.tocsr()
    elif library == "polars" and hasattr(example, "collect"):
        example = example.collect()
    elif is_arrow(example):
        example = example.to_pandas()
    elif isinstance(example, Sequence) and not isinstance(example, str | bytes):
        example = list(example)
    elif not hasattr(example, "__array__"):
        raise BadRequest(f"expected {_KINDS}, got {type(example).__name__}", "example")
    elif library not in ("pandas", "polars", "torch") or not hasattr(example, "shape"):
        example = np.asarray(example)
    if not count_rows(example):
        raise BadRequest("it has no rows", "example")
    return example


def count_rows(rows: Any) -> int:
    if isinstance(rows, Mapping):
        return count_rows(next(iter(rows.values()), []))
    return len(rows) if isinstance(rows, list) else next(iter(map(int, rows.shape)), 0)


def take_rows(rows: Any, positions: Sequence[int]) -> Any:
    """Return the rows at these positions, in the same type and with the same dtypes."""
    if isinstance(rows, Mapping):
        return {name: take_rows(values, positions) for name, values in rows.items()}
    if isinstance(rows, list):
        return [rows[position] for position in positions]
    return (rows.iloc if hasattr(rows, "iloc") else rows)[list(positions)]


def row_width(rows: Any) -> int:
    """Return about how many values a row holds."""
    if isinstance(rows, Mapping):
        return sum(map(row_width, rows.values()))
    if isinstance(rows, list):
        first = rows[0]
        if hasattr(first, "shape"):
            return int(np.prod(tuple(first.shape)))
        return row_width(first) * len(first) if isinstance(first, list) and first else 1
    return int(np.prod(tuple(rows.shape)[1:]))


def names_taken(names: Collection[str], recorded: Collection[str]) -> set[str]:
    """Return the names that a model's record of its columns stands for, or all if it has none."""
    inexact = {folded(name) for name in set(recorded).difference(names)}
    return {name for name in names if not recorded or name in recorded or folded(name) in inexact}
