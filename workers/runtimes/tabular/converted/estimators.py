"""Defines the last steps of a converted model, which give its outputs."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from batchline.core.data.tensors import Array, Tensors
from workers.runtimes.tabular.converted.data import DataForm, numbers, take
from workers.runtimes.tabular.converted.parts import ConvertedPart, GraphPart, Host

Link = Literal["identity", "exp", "sigmoid", "softmax"]
Label = str | int | float | bool
OutputType = Annotated[str, msgspec.Meta(pattern=r"^[<|][biufOSU]\d{0,4}$")]

# Adding up leaves takes this many numbers at a time, so that they stay in the CPU's cache.
_MOST_LEAF_VALUES = 2**17


class TreeEstimator(GraphPart, tag="trees", kw_only=True):
    """Runs a forest or a booster.

    ONNX Runtime gives a sum of trees only in FP32. Where the library's sum is in FP64, the graph
    gives the leaf that each tree reaches, and `leaves` are added up here, in the library's order.
    """

    trees: int
    # `leaf_width` numbers a leaf, in little-endian FP64. Empty if the graph gives the sums.
    leaves: bytes = b""
    leaf_width: int = 1
    # The trees take turns to add to this many groups of scores, such as a booster's classes.
    groups: int = 1
    divisor: float = 1
    link: Link = "identity"
    classes: list[Label] = []
    # What the library picks a label by, since scores that differ can round to one probability.
    # Of two classes, "sign" picks the second also for a score of zero.
    picks_by: Literal["probability", "score", "sign"] = "probability"
    # The columns that the graph takes, if not all.
    positions: list[int] | None = None
    # A number that means a gap once it is in FP32, and whether a cell does that a sparse matrix
    # leaves out. A dense matrix then stands for one that leaves out its zeros.
    missing: float | None = None
    zero_is_missing: bool = False
    # The columns that hold categories' codes, and how the library makes a fraction whole.
    coded: list[int] = []
    rounding: Literal["trunc", "floor"] = "trunc"

    def open(self, host: Host) -> None:
        super().open(host)
        self._leaves = np.frombuffer(self.leaves, "<f8").reshape(-1, self.leaf_width)
        texts = any(isinstance(name, str) for name in self.classes)
        self._classes = np.array(self.classes, object if texts else None)

    def run(self, data: Any) -> Tensors:
        data = data if self.positions is None else take(data, self.positions)
        self.refusals.check(matrix := numbers(data))
        scores = self._scores(self._as_the_library_reads(matrix, data))
        values = _linked(self.link, scores if self.divisor == 1 else scores / self.divisor)
        if not self.classes:
            return {"prediction": values[:, 0] if values.shape[1] == 1 else values}
        if values.shape[1] < len(self.classes):
            values = np.concatenate([1 - values, values], axis=1)
        return {"label": self._classes.take(self._picked(scores, values)), "probabilities": values}

    def _picked(self, scores: Array, probabilities: Array) -> Any:
        if self.picks_by == "probability":
            return probabilities.argmax(axis=1)
        if scores.shape[1] > 1:
            return scores.argmax(axis=1)
        return (scores[:, 0] >= 0 if self.picks_by == "sign" else scores[:, 0] > 0).astype(np.intp)

    def _as_the_library_reads(self, matrix: Array, data: Any) -> Array:
        if self.zero_is_missing:
            stored = matrix != 0
            if hasattr(data, "tocoo"):
                cells = data.tocoo()
                stored[cells.row, cells.col] = True
            matrix = np.where(stored, matrix, np.nan)
        if self.missing is not None:
            with np.errstate(over="ignore"):
                gaps = matrix.astype(np.float32) == np.float32(self.missing)
            matrix = np.where(gaps, np.nan, matrix)
        if self.coded:
            matrix = matrix.copy()
            matrix[:, self.coded] = getattr(np, self.rounding)(matrix[:, self.coded])
        return matrix

    def _scores(self, matrix: Array) -> Array:
        if not self.leaves:
            # A forest's votes are whole numbers, so FP32 holds them. Their shares need FP64.
            sums = self.call(matrix)[0]
            return sums if self.divisor == 1 else sums.astype(np.float64)
        size = max(_MOST_LEAF_VALUES // (self.trees * self.leaf_width), 2)
        if len(matrix) > size:
            starts = range(0, len(matrix), size)
            return np.concatenate([self._scores(matrix[at : at + size]) for at in starts])
        reached = self.call(matrix)[0].T.astype(np.intp, order="C")
        values = self._leaves.take(reached, 0)
        values = values.reshape(-1, self.groups, len(matrix), self.leaf_width)
        # Along the first axis `sum` adds one row after the other, unless a row is one number.
        sums = values.sum(axis=0) if values[0].size > 1 else values.cumsum(axis=0)[-1]
        return np.asarray(sums.transpose(1, 0, 2).reshape(len(matrix), -1))


def _linked(link: Link, scores: Array) -> Array:
    if link == "identity":
        return scores
    if link == "softmax":
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))
    with np.errstate(over="ignore"):
        return np.asarray(np.exp(scores) if link == "exp" else 1 / (1 + np.exp(-scores)))


class GraphEstimator(GraphPart, tag="graph", kw_only=True):
    """Runs an estimator that skl2onnx has converted."""

    # For each of the graph's first outputs: its name, and its dtype and shape in the library.
    outputs: list[tuple[str, OutputType, list[int]]]

    def run(self, data: Any) -> Tensors:
        self.refusals.check(matrix := numbers(data))
        return {
            name: values.astype(dtype, copy=False).reshape(len(matrix), *shape)
            for (name, dtype, shape), values in zip(self.outputs, self.call(matrix), strict=False)
        }


class Transformed(ConvertedPart, tag="transformed"):
    """Ends a model that only transforms."""

    form: DataForm

    def run(self, data: Any) -> Tensors:
        return {"transformed": self.form.restore(data)}


class LibraryEstimator(ConvertedPart, tag="library"):
    """Runs a last step that stayed in its library."""

    path: list[int]
    # Set if a converted step comes before it.
    form: DataForm | None

    def open(self, host: Host) -> None:
        self._step, self._answer = host.find(self.path), host.answer

    def run(self, data: Any) -> Tensors:
        assert self._answer
        return self._answer(self._step, self.form.restore(data) if self.form else data)


LastStep = TreeEstimator | GraphEstimator | Transformed | LibraryEstimator
