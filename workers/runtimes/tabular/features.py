"""Maps a version's inputs to a table model's features: an input a column, or one row of numbers."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any, cast

import numpy as np

from batchline.core.config.version_config import RAW, Example, VersionConfig
from batchline.core.data.checks import listed
from batchline.core.data.columns import NA_VALUES
from batchline.core.data.datetimes import NAT
from batchline.core.data.parameters import Parameters
from batchline.core.data.tensors import DTYPES, TEXTS, Array, Datatype, Tensors, datatype_of
from batchline.core.errors import InvalidConfig, InvalidInput, ModelError
from batchline.core.versions import Version
from workers.runtimes.base import ArtifactTensor, Reference
from workers.runtimes.tabular.categories import Categories, needs_coding, table_categories

NUMBERS = cast(tuple[Datatype, ...], tuple(name for name in DTYPES if name not in TEXTS))
# A column with more values may hold ids or names, so none is shown in a signature or an example.
MOST_CATEGORIES_SHOWN = 64


@dataclass(frozen=True)
class Features:
    """The model's `width` columns, and their `names` where they have any.

    With `row`, callers send them all in that one input. Otherwise each is an input.
    """

    names: tuple[str, ...]
    width: int
    row: str | None
    categories: Categories = field(default_factory=Categories)

    def with_categories(self, categories: Categories, config: VersionConfig) -> "Features":
        for name in table_categories(config).keys() & categories.values.keys():
            if not self.row and needs_coding(categories.values[name]):
                problem = f"the model codes {name} itself; register it without these categories"
                raise InvalidConfig(problem, "translator.options.columns")
        return replace(self, categories=categories)

    def check_declared(self, config: VersionConfig) -> None:
        """Raise InvalidConfig if a new version leaves open what a column's values stand for."""
        if not self.row and self.categories.question:
            raise self.categories.question
        for name, values in self.categories.values.items():
            if self.row and is_raw(config) and needs_coding(values):
                raise InvalidConfig(
                    f"in a row of numbers, the categories of {name} would be taken for their "
                    "codes; leave the inputs out, and the model takes an input a column",
                    "signature.inputs",
                )

    def describe(self) -> tuple[ArtifactTensor, ...]:
        """Return the inputs of a booster, which takes a missing value in any column."""
        if self.row:
            row = replace(column(self.row, "FP64"), shape=(-1, self.width), omissible=False)
            return (replace(row, columns=self.names, nullable=True),)
        tensors = []
        for name in self.names:
            values = self.categories.values.get(name, ())
            datatype = datatype_of_values(values) if len(values) else "FP64"
            tensor = column(name, datatype, values)
            tensors.append(replace(tensor, nullable=True, categories=self._shown(name)))
        return tuple(tensors)

    def examples(self, config: VersionConfig) -> tuple[Example, ...]:
        """Return two example rows if there are categories, which no dummy input would hit."""
        if self.row or not self.categories.values:
            return ()
        declared = {spec.model_name: spec.datatype for spec in config.signature.inputs}
        rows: list[dict[str, Any]] = [{}, {}]
        for name in self.names:
            values: Sequence[Any] = [True, False] if declared.get(name) == "BOOL" else [1, 2]
            if len(self.categories.values.get(name, ())):
                values = self._shown(name) or [None]
            rows[0][name], rows[1][name] = values[0], values[-1]
        return tuple(map(Example, rows))

    def matrix(self, inputs: Tensors) -> Array:
        """Return a row of numbers an item, with codes for categories and NaN where missing."""
        if self.row:
            return inputs[self.row].astype(np.float64, copy=False)
        self.check_rivals(inputs)
        matrix = np.full((count_rows(inputs), self.width), np.nan)
        for position, name in enumerate(self.names):
            if type(cells := inputs.get(name)) is np.ndarray:
                matrix[:, position] = self.codes(name, cells) if name in self._codes else cells
            elif cells is not None:
                values, gaps = split_gaps(cells)
                given = values[~gaps]
                matrix[~gaps, position] = self.codes(name, given) if name in self._codes else given
        return matrix

    def codes(self, name: str, values: Array) -> list[float]:
        """Return the code of each value of a categorical column, or NaN where it has none."""
        self._check_known(name, cells := values.tolist())
        return list(map(self._codes[name].get, cells, repeat(np.nan)))

    def check_categories(self, inputs: Tensors) -> None:
        """Refuse items with a category that the library would, or that is in doubt."""
        self.check_rivals(inputs)
        for name in self._codes.keys() & inputs.keys():
            self._check_known(name, inputs[name].tolist())

    def _check_known(self, name: str, cells: list[Any]) -> None:
        unknown = set(cells).difference(self._codes[name]) if name in self.categories.closed else ()
        if any(cell is not None and cell == cell for cell in unknown):
            raise unknown_category(name, self._codes[name])

    def _shown(self, name: str) -> tuple[Any, ...]:
        values = self.categories.values.get(name, ())
        return tuple(_present(values).tolist()) if len(values) <= MOST_CATEGORIES_SHOWN else ()

    def check_rivals(self, inputs: Tensors) -> None:
        """Refuse items whose answer depends on what a stored version never declared."""
        for name, values in self.categories.rivals.items():
            if name in inputs and not set(values).isdisjoint(inputs[name].tolist()):
                raise ModelError(str(self.categories.question))

    @cached_property
    def _codes(self) -> dict[str, dict[Any, int]]:
        return {
            name: {value: code for code, value in enumerate(values)}
            for name, values in self.categories.values.items()
        }


def choose_features(names: Sequence[str], width: int, config: VersionConfig) -> Features:
    """Choose between an input a column and one row, by the config or else by the model."""
    declared = [spec.model_name for spec in config.signature.inputs]
    if len(declared) == 1 and config.signature.inputs[0].shape and declared[0] not in names:
        return Features(tuple(names), width, declared[0])
    if declared and not names:
        if width not in (-1, len(declared)):
            problem = f"the model takes {width} columns, but the signature has {len(declared)}"
            raise InvalidConfig(problem, "signature.inputs")
        names, width = declared, len(declared)
    # LightGBM records a space in a name as an underscore.
    spelled = {name.replace(" ", "_"): name for name in set(declared).difference(names)}
    return Features(tuple(spelled.get(name, name) for name in names), width, None if names else "x")


def reference(
    name: str, version: Version, answer: Callable[[Tensors], Mapping[str, Any]]
) -> Reference | None:
    """Wrap a library's call for a batch, which goes by the model's names, as one for an item."""
    signature = version.signature
    if not is_raw(version.config) or version.whole_tensors:
        return None

    def answer_item(inputs: Tensors, _: Parameters) -> dict[str, Any]:
        given = [spec for spec in signature.inputs if spec.name in inputs]
        outputs = answer({spec.model_name: inputs[spec.name][np.newaxis] for spec in given})
        wanted = [spec for spec in signature.outputs if spec.model_name in outputs]
        return {spec.name: np.asarray(outputs[spec.model_name])[0, ...] for spec in wanted}

    return Reference(name, answer_item)


def is_raw(config: VersionConfig) -> bool:
    return (config.translator or RAW).name == RAW.name


def column(name: str, datatype: Datatype, known: Iterable[Any] = ()) -> ArtifactTensor:
    """Describe the input for one column. `known` holds the values that the model has learned."""
    if datatype in TEXTS:
        texts = tuple(sorted(NA_VALUES.intersection(known)))
        return ArtifactTensor(name, datatype, (-1,), omissible=True, not_missing=texts)
    # These libraries take a boolean wherever they take a number, and record no difference.
    return ArtifactTensor(name, datatype, (-1,), omissible=True, also=NUMBERS, booleans=True)


def unknown_category(name: str, known: Collection[Any]) -> InvalidInput:
    few = len(known) <= MOST_CATEGORIES_SHOWN
    expected = listed(known) if few else f"one of the {len(known)} that the model was trained on"
    return InvalidInput(f"unknown category; expected {expected}", name)


def blame_gaps(error: Exception, config: VersionConfig, inputs: Tensors) -> None:
    """Raise InvalidInput for a batch that failed, if it has a gap where an input takes none.

    NaN and NaT pass the checks of any input, where null would have been refused by name.
    """
    for spec in config.signature.inputs:
        whole = not (spec.nullable or spec.shape or spec.datatype == "STRING")
        cells = inputs[spec.model_name].tolist() if whole and spec.model_name in inputs else ()
        if any(cell != cell or cell == NAT for cell in cells):
            problem = f"the model fails on this missing value ({str(error)[:200]})"
            raise InvalidInput(problem, spec.model_name) from error


def count_rows(inputs: Tensors) -> int:
    """Return the number of items in a batch, or 1 if every value is missing.

    Such a batch shows no length, so the executor halves it until one row answers it.
    """
    return len(next(iter(inputs.values()))) if inputs else 1


def split_gaps(cells: Array) -> tuple[Array, Array]:
    """Return a column's values and which of them are masked, as `takes_gaps` describes."""
    return np.ma.getdata(cells), np.ma.getmaskarray(cells)


def datatype_of_values(values: Iterable[Any]) -> Datatype:
    return cast(Datatype, datatype_of(_present(values)))


def _present(values: Iterable[Any]) -> Array:
    """Return classes or categories as an array, without those that stand for a missing value."""
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    return np.array([value for value in plain if value is not None and value == value])
