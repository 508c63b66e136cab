"""How a model of tables takes its features: an input a column, or one row of numbers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, cast

import numpy as np

from batchline.core.config import Example, VersionConfig
from batchline.core.errors import InvalidConfig, InvalidInput
from batchline.core.tensors import DTYPES, TEXTS, Array, Datatype, Tensors, datatype_of
from workers.runtimes.base import Tensor

NUMBERS = cast(tuple[Datatype, ...], tuple(name for name in DTYPES if name not in TEXTS))
_MADE_UP: dict[str, list[Any]] = {
    "STRING": ["hello", "good day"],
    "BYTES": [{"b64": "YQ=="}],
    "BOOL": [True, False],
}


@dataclass(frozen=True)
class Features:
    """`names` is empty where the model takes the single input `row`, of `width` numbers."""

    names: tuple[str, ...]
    width: int
    row: str = "x"
    # For each categorical column, the code of each value.
    categories: Mapping[str, Mapping[Any, int]] = field(default_factory=dict)

    def describe(self) -> tuple[Tensor, ...]:
        if not self.names:
            return (Tensor(self.row, "FP64", (-1, self.width), also=NUMBERS),)
        return tuple(column(name, self.datatype(name)) for name in self.names)

    def datatype(self, name: str) -> Datatype:
        values = self.categories.get(name)
        return "FP64" if values is None else datatype_of_values(list(values))

    def examples(self) -> tuple[Example, ...]:
        """Two rows where there are categories, which no seeded input would hit."""
        return made_up_rows(self.describe(), self.categories) if self.categories else ()

    def matrix(self, inputs: Tensors, unknown_is_missing: bool) -> Array:
        """A row of numbers an item: codes for categories, and NaN for a column left out."""
        if not self.names:
            return inputs[self.row].astype(np.float64, copy=False)
        matrix = np.full((count_rows(inputs), self.width), np.nan)
        for position, name in enumerate(self.names):
            if name in inputs:
                matrix[:, position] = self._numbers(name, inputs[name], unknown_is_missing)
        return matrix

    def _numbers(self, name: str, values: Array, unknown_is_missing: bool) -> Any:
        if name not in self.categories:
            return values
        codes, cells = self.categories[name], values.tolist()
        if not unknown_is_missing and any(cell == cell and cell not in codes for cell in cells):
            known = ", ".join(map(str, islice(codes, 20))) + (", ..." if len(codes) > 20 else "")
            raise InvalidInput(f"unknown category; expected {known}", name)
        return [codes.get(cell, np.nan) for cell in cells]


def choose_features(
    names: Sequence[str],
    width: int,
    config: VersionConfig,
    categories: Mapping[int, Sequence[Any]] | None = None,
) -> Features:
    """The model's own form, unless the config asks for the other. `categories` go by position."""
    declared = config.signature.inputs
    if len(declared) == 1 and declared[0].shape and declared[0].model_name not in names:
        return Features((), width, declared[0].model_name)
    if declared and not names:
        if len(declared) != width:
            problem = f"the model takes {width} columns, but the signature has {len(declared)}"
            raise InvalidConfig(problem, "signature.inputs")
        names = [spec.model_name for spec in declared]
    coded = {
        names[position]: {value: code for code, value in enumerate(values)}
        for position, values in (categories or {}).items()
        if names
    }
    return Features(tuple(names), width, categories=coded)


def made_up_rows(
    columns: Sequence[Tensor], categories: Mapping[str, Iterable[Any]]
) -> tuple[Example, ...]:
    rows: list[dict[str, Any]] = [{}, {}]
    for tensor in columns:
        known = _present(categories.get(tensor.name, ())).tolist()
        values = known or _MADE_UP.get(str(tensor.datatype), [1, 2])
        rows[0][tensor.name], rows[1][tensor.name] = values[0], values[-1]
    return tuple(map(Example, rows))


def column(name: str, datatype: Datatype) -> Tensor:
    also = () if datatype in TEXTS else NUMBERS
    return Tensor(name, datatype, (-1,), omissible=True, also=also)


def count_rows(inputs: Tensors) -> int:
    if not inputs:
        raise InvalidInput("the item has no column at all")
    return len(next(iter(inputs.values())))


def datatype_of_values(values: Sequence[Any]) -> Datatype:
    return cast(Datatype, datatype_of(_present(values)))


def classified(probabilities: Array) -> Tensors:
    """A booster's probabilities as its scikit-learn class gives them, with the likeliest class."""
    if probabilities.ndim == 1:
        probabilities = np.stack([1 - probabilities, probabilities], axis=1)
    return {"label": probabilities.argmax(axis=1), "probabilities": probabilities}


def describe_outputs(outputs: Tensors) -> tuple[Tensor, ...]:
    """From what one call gave."""
    return tuple(
        Tensor(name, cast(Datatype, datatype_of(array)), (-1, *array.shape[1:]), also=_also(array))
        for name, array in outputs.items()
    )


def _present(values: Iterable[Any]) -> Array:
    """Classes or categories, less those that stand for a missing value."""
    return np.array([value for value in values if value is not None and value == value])


def _also(array: Array) -> tuple[Datatype, ...]:
    return () if datatype_of(array) in TEXTS else NUMBERS
