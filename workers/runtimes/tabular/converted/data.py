"""Reads the data that passes between a converted model's steps.

That is a batch's own columns, a matrix, or whatever a step that stayed in scikit-learn gave: an
array, a sparse matrix or a DataFrame. Neither pandas nor scipy is imported for the first two.
"""

from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from batchline.core.data.tensors import Array

# numpy would also take a dtype of which one element fills the memory.
NumberType = Annotated[str, msgspec.Meta(pattern=r"^(bool|object|(u?int|float)\d+)$")]
# FP64 holds every whole number below this.
_MOST_WHOLE = 2.0**53


@dataclass(slots=True)
class CellColumns:
    """A batch's inputs, in the model's order. A column is masked or None where it has gaps."""

    arrays: list[Array | None]
    # What stands for a gap in each column, as in training: NaN or None.
    gaps: list[float | None]
    rows: int


def take(data: Any, positions: list[int] | int) -> Any:
    """Return some columns, in the form that the data has. A lone position gives one axis."""
    if isinstance(data, CellColumns) and isinstance(positions, list):
        arrays, gaps = data.arrays, data.gaps
        return CellColumns([arrays[p] for p in positions], [gaps[p] for p in positions], data.rows)
    if hasattr(data, "iloc"):
        return data.iloc[:, positions]
    return (data.tocsr() if hasattr(data, "tocsr") else data)[:, positions]


def numbers(data: Any) -> Array:
    """Return the data as a dense matrix in FP64, with NaN for a gap. It may be the data itself."""
    if isinstance(data, CellColumns):
        matrix = np.empty((data.rows, len(data.arrays)))
        for position, array in enumerate(data.arrays):
            matrix[:, position] = np.nan if array is None else array
            if isinstance(array, np.ma.MaskedArray):
                matrix[array.mask, position] = np.nan
        return matrix
    if hasattr(data, "iloc"):
        data = data.to_numpy(np.float64, na_value=np.nan)
    return np.asarray(data.toarray() if hasattr(data, "toarray") else data, np.float64)


def cells(data: Any, position: int) -> list[Any]:
    """Return one column's values as Python's objects."""
    if not isinstance(data, CellColumns):
        return list(take(data, position).tolist())
    array, gap = data.arrays[position], data.gaps[position]
    if array is None:
        return [gap] * data.rows
    if gap is None or isinstance(array, np.ma.MaskedArray):
        return [gap if cell is None or cell != cell else cell for cell in array.tolist()]
    return list(array.tolist())


class DataForm(msgspec.Struct, frozen=True):
    """The form in which the library gave a step its data, so that a matrix can be put in it."""

    kind: Literal["array", "frame", "series", "csr_matrix", "csr_array"]
    # One for each of a frame's columns, and otherwise one for all.
    dtypes: list[NumberType]
    labels: list[str | int] = []

    def restore(self, matrix: Any) -> Any:
        if self.kind.startswith("csr"):
            return getattr(import_module("scipy.sparse"), self.kind)(matrix, dtype=self.dtypes[0])
        matrix = numbers(matrix)
        if self.kind == "array":
            return _as(matrix, self.dtypes[0])
        pandas = import_module("pandas")
        if self.kind == "series":
            return pandas.Series(_as(matrix, self.dtypes[0]), name=self.labels[0])
        if len(set(self.dtypes)) == 1:
            return pandas.DataFrame(_as(matrix, self.dtypes[0]), columns=self.labels)
        columns = map(_as, matrix.T, self.dtypes)
        return pandas.DataFrame(dict(zip(self.labels, columns, strict=True)))


def _as(values: Array, dtype: str) -> Array:
    """Return a copy in this dtype. Integers with a gap stay floats, as they do in pandas."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    if cast.dtype.kind in "iu" and (np.abs(values) >= _MOST_WHOLE).any():
        raise ValueError("an integer is too large for the converted steps, which round it")
    return values.copy() if cast.dtype.kind in "biu" and (cast != values).any() else cast


def layout_of(data: Any) -> list[str] | int:
    """Return the names of the data's columns, else their number, or 0 if it has no columns."""
    if hasattr(data, "columns"):
        return [str(label) for label in data.columns]
    shape: Any = getattr(data, "shape", ())
    return shape[1] if len(shape) == 2 else 0
