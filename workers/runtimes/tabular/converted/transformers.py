"""Defines the steps that prepare a converted model's data. Most give a matrix in FP64."""

from importlib import import_module
from typing import Annotated, Any, Literal, Union

import msgspec
import numpy as np

from batchline.core.data.tensors import Array
from workers.runtimes.tabular.converted.data import DataForm, cells, layout_of, numbers, take
from workers.runtimes.tabular.converted.parts import ConvertedPart, GraphPart, Host, Refusals

# Converted steps compute on dense matrices, so wider sparse data is left to the library.
MOST_DENSE_COLUMNS = 2048
# Where the unknown value goes in an error of `Coding`.
THE_VALUE = "{value}"

Key = str | int | float | bool | None
Precision = Literal["float32", "float64"]
Transformer = Union[
    "Serial", "Branches", "Imputation", "Lookup", "Ufunc", "GraphTransformer", "LibraryTransformer"
]


class Serial(ConvertedPart, tag="serial"):
    """Runs steps one after the other, as a pipeline does. With none, it passes its data on."""

    steps: list[Transformer] = []

    def open(self, host: Host) -> None:
        for step in self.steps:
            step.open(host)

    def run(self, data: Any) -> Any:
        for step in self.steps:
            data = step.run(data)
        return data


class Branch(msgspec.Struct):
    """One of `Branches`: a step, and the columns that it gets. None stands for all."""

    positions: list[int] | int | None
    step: Transformer


class Branches(ConvertedPart, tag="branches"):
    """Runs steps side by side and joins their columns, as a ColumnTransformer does."""

    branches: list[Branch]
    sparse: bool = False

    def open(self, host: Host) -> None:
        for branch in self.branches:
            branch.step.open(host)

    def run(self, data: Any) -> Any:
        parts = [
            each.step.run(data if each.positions is None else take(data, each.positions))
            for each in self.branches
        ]
        if not self.sparse:
            return np.concatenate([numbers(part) for part in parts], axis=1)
        sparse = import_module("scipy.sparse")
        parts = [sparse.csr_matrix(p if sparse.issparse(p) else numbers(p)) for p in parts]
        return sparse.hstack(parts, "csr")


class Imputation(ConvertedPart, tag="imputation"):
    """Fills gaps in numbers, as a SimpleImputer does."""

    # A column whose value is NaN had none in training, and is dropped.
    values: list[float]
    missing: float
    # The columns for which a further one says whether there was a gap.
    indicated: list[int] = []
    refusals: Refusals = Refusals()

    def open(self, host: Host) -> None:
        self._values = np.array(self.values)
        self._kept = np.flatnonzero(self._values == self._values)

    def run(self, data: Any) -> Array:
        self.refusals.check(matrix := numbers(data))
        gaps = matrix == self.missing if self.missing == self.missing else np.isnan(matrix)
        filled = np.where(gaps, self._values, matrix)
        if len(self._kept) < len(self.values):
            filled = filled[:, self._kept]
        return np.hstack([filled, gaps[:, self.indicated]]) if self.indicated else filled


class Coding(msgspec.Struct, omit_defaults=True):
    """What each value of one column becomes. After the `keys` come NaN, and any other value."""

    keys: list[Key]
    # For each of those, the columns of the output that it sets, and to what.
    entries: list[dict[int, float]]
    # The library's error for those that it refuses, by their position.
    errors: dict[int, str] = {}


class Lookup(ConvertedPart, tag="lookup"):
    """Encodes categories from tables of what the library's encoder gave for each."""

    codings: list[Coding]
    width: Annotated[int, msgspec.Meta(ge=1, le=MOST_DENSE_COLUMNS)]

    def open(self, host: Host) -> None:
        self._columns: list[tuple[dict[Key, int], int]] = []
        self._errors: dict[int, str] = {}
        entries: list[dict[int, float]] = []
        for coding in self.codings:
            codes = {key: len(entries) + at for at, key in enumerate(coding.keys)}
            self._columns.append((codes, len(entries) + len(coding.keys)))
            self._errors |= {len(entries) + at: error for at, error in coding.errors.items()}
            entries += coding.entries
        # An entry that sets fewer columns than the longest also writes to a spare one.
        self._positions = np.full((len(entries), max(map(len, entries))), self.width)
        self._values = np.zeros(self._positions.shape)
        for code, entry in enumerate(entries):
            self._positions[code, : len(entry)] = list(entry)
            self._values[code, : len(entry)] = list(entry.values())

    def run(self, data: Any) -> Array:
        columns = [self._codes(cells(data, at), *each) for at, each in enumerate(self._columns)]
        codes = np.array(columns)
        matrix = np.zeros((codes.shape[1], self.width + 1))
        rows = np.arange(len(matrix))[:, np.newaxis]
        matrix[rows, self._positions.take(codes, 0)] = self._values.take(codes, 0)
        return matrix[:, :-1]

    def _codes(self, column: list[Any], known: dict[Key, int], gap: int) -> list[Any]:
        codes = list(map(known.get, column))
        if None in codes:
            # pandas' NA raises here, and the library then answers the batch.
            codes = [known.get(cell, gap if cell != cell else gap + 1) for cell in column]
        if self._errors and not self._errors.keys().isdisjoint(codes):
            for cell, code in zip(column, codes, strict=True):
                if code in self._errors:
                    raise ValueError(self._errors[code].replace(THE_VALUE, str(cell)))
        return codes


class Ufunc(ConvertedPart, tag="ufunc"):
    """Applies one of numpy's functions to each number, as `FunctionTransformer(np.log1p)` does."""

    name: str
    precision: Precision = "float64"
    refusals: Refusals = Refusals()

    def open(self, host: Host) -> None:
        self._function = getattr(np, self.name, None)
        if not isinstance(self._function, np.ufunc):
            raise ValueError(f"numpy has no ufunc {self.name!r}")

    def run(self, data: Any) -> Array:
        self.refusals.check(matrix := numbers(data))
        with np.errstate(all="ignore"):
            return numbers(self._function(matrix.astype(self.precision)))  # type: ignore[misc]


class GraphTransformer(GraphPart, tag="graph"):
    """Runs a transformer of numbers that skl2onnx has converted."""

    def run(self, data: Any) -> Array:
        self.refusals.check(matrix := numbers(data))
        return numbers(self.call(matrix)[0])


class LibraryTransformer(ConvertedPart, tag="library"):
    """Runs a transformer that stayed in scikit-learn."""

    path: list[int]
    # Set if a converted step comes before it.
    form: DataForm | None
    # The columns that it gave at conversion. Converted steps take them by position.
    layout: list[str] | int

    def open(self, host: Host) -> None:
        self._step = host.find(self.path)

    def run(self, data: Any) -> Any:
        given = self._step.transform(self.form.restore(data) if self.form else data)
        if layout_of(given) != self.layout:
            raise ValueError("the step gave other columns than at conversion")
        return given
