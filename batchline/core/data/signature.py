"""Declares what one item's inputs, outputs and parameters must look like."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, TypeVar

import numpy as np
from msgspec import Meta

from batchline.core.config.options import Options
from batchline.core.data import datetimes, json_text
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.tensors import (
    FLOATS,
    INTEGER_RANGES,
    NUMERIC_DATATYPES,
    Array,
    Datatype,
    Misfit,
)
from batchline.core.data.values import MAX_RANK, as_digits, as_numbers, from_digits, to_array

T = TypeVar("T")
Shape = Annotated[tuple[Annotated[int, Meta(ge=-1)], ...], Meta(max_length=MAX_RANK)]


class TensorSpec(Options, frozen=True, dict=True):
    """Declares one tensor of one item, without the batch axis. In `shape`, -1 is any length."""

    name: Annotated[str, Meta(min_length=1, max_length=256)]
    datatype: Datatype
    shape: Shape
    min: int | float | None = None
    max: int | float | None = None
    default: Any = None
    optional: bool = False
    tensor: str | None = None
    # Whether null or an empty cell means a missing value. The input itself must still be sent.
    nullable: bool = False
    # The names along the last axis, by which a table's columns are matched to them.
    columns: tuple[str, ...] = ()
    # The classes that an output stands for, in the model's order.
    classes: tuple[str | int | float | bool, ...] = ()
    # Texts such as NA that are values of this input, though in a file they usually mean missing.
    not_missing: tuple[str, ...] = ()
    # Whether true and false count as the numbers 1 and 0.
    booleans: bool = False
    # Whether a STRING also takes a whole number or a boolean, as its digits, or FP64 such a text.
    digits: bool = False
    # Whether a single STRING also takes a list or an object, as its JSON.
    json: bool = False
    # Whether the model has no use for this input, so that any value is taken and dropped.
    ignored: bool = False
    # The shape inside the model, if that differs. Axes of any length pair up in order.
    reshape: Shape | None = None
    # The rest say how a table's column was in training. This is its dtype in pandas, without a
    # zone, or `date` or `time` for Python's objects.
    dtype: Annotated[str, Meta(max_length=256)] | None = None
    # The zone of a DATETIME, as a name or an offset. With a `dtype` and no zone, it had none.
    zone: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    # A categorical column's values, in the order of their codes. Intervals and dates are text.
    categories: tuple[str | int | float | bool, ...] = ()
    ordered: bool = False
    categories_dtype: Annotated[str, Meta(max_length=256)] | None = None
    # Whether its missing cells were None, which scikit-learn tells from NaN.
    none_is_missing: bool = False

    def __post_init__(self) -> None:
        if self.zone and self.datatype != "DATETIME":
            raise ValueError(f"{self.datatype} cannot have a zone")
        if self.digits and self.datatype not in ("STRING", "FP64"):
            raise ValueError(f"{self.datatype} cannot take numbers as their digits")
        if self.json and (self.datatype != "STRING" or self.shape):
            raise ValueError("only a single STRING can take JSON")
        if self.categories:
            self._check_categories()
        if self.ignored and not self.optional:
            raise ValueError("an input that is ignored must be optional")
        if self.booleans and self.datatype not in FLOATS and self.datatype not in INTEGER_RANGES:
            raise ValueError(f"{self.datatype} cannot take booleans as numbers")
        if len({(s.count(-1), math.prod(s)) for s in (self.shape, self.model_shape)}) > 1:
            raise ValueError(f"{list(self.shape)} cannot be reshaped to {list(self.model_shape)}")
        if self.columns and self.shape[-1:] != (len(self.columns),):
            raise ValueError(
                f"{len(self.columns)} columns need the shape [{len(self.columns)}], "
                f"not {list(self.shape)}"
            )
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        if bounds and self.datatype not in FLOATS and self.datatype not in INTEGER_RANGES:
            raise ValueError(f"{self.datatype} cannot have a min or a max")
        if not all(map(math.isfinite, bounds)):
            raise ValueError("min and max must be finite; leave one out for no bound")
        if bounds != sorted(bounds):
            raise ValueError(f"min {self.min} is above max {self.max}")
        if self.default is not None:
            try:
                _ = self.default_array
            except Misfit as error:
                raise ValueError(f"the default does not fit: {error}") from error

    def _check_categories(self) -> None:
        if self.dtype not in (None, "category"):
            raise ValueError(f"categories need the dtype category, not {self.dtype}")
        if len(set(self.categories)) < len(self.categories):
            raise ValueError("a category is listed twice")
        try:
            to_array(self.categories, self.datatype)
        except Misfit as error:
            raise ValueError(f"the categories do not fit: {error}") from error

    @property
    def categorical(self) -> bool:
        """Whether the column had the dtype category. Its categories may be unknown."""
        return bool(self.categories) or self.dtype == "category"

    @cached_property
    def words_for_missing(self) -> tuple[str | bytes, ...]:
        """Return the texts that stand for null, if the input is nullable."""
        if self.datatype in FLOATS:
            return ("",)
        words = ["NaN"] if self.datatype == "BYTES" else ["", "NaN"]
        words += [datetimes.NAT] if self.datatype == "DATETIME" else []
        words = [word for word in words if word not in (*self.not_missing, *self.categories)]
        return (*words, *(word.encode() for word in words))

    @property
    def required(self) -> bool:
        """Whether an item must give this input."""
        return self.default is None and not self.optional

    @property
    def model_name(self) -> str:
        """Return the tensor's name inside the model."""
        return self.tensor or self.name

    @property
    def model_shape(self) -> tuple[int, ...]:
        """Return one item's shape inside the model."""
        return self.shape if self.reshape is None else self.reshape

    def __str__(self) -> str:
        return f"{self.datatype} of shape {list(self.shape)}"

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return shape == self.shape or (
            len(shape) == len(self.shape)
            and all(wanted in (-1, got) for wanted, got in zip(self.shape, shape, strict=True))
        )

    @cached_property
    def default_array(self) -> Array:
        """Return the default as one item's read-only tensor. A single value fills a fixed shape."""
        array = to_array(self.default, self.datatype, str(self))
        if array.ndim == 0 and -1 not in self.shape:
            array = np.broadcast_to(array, self.shape)
        return np.broadcast_to(fitted := self.fit(array), fitted.shape)

    def fit(self, value: object) -> Array:
        """Convert an array or nested values to one item's tensor. Raise Misfit if it cannot."""
        if self.json:
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            value = json_text.to_text(plain) if isinstance(plain, list | dict) else value
        array = self._convert(value, str(self))
        if not array.size and not isinstance(value, np.ndarray):
            # An empty list cannot show the axes below it.
            hidden = [max(length, 0) for length in self.shape[array.ndim :]]
            array = array.reshape(*array.shape, *hidden)
        self._check(array, array.shape)
        return array

    def fit_column(self, column: Array) -> Array:
        """Convert and check many items' stacked tensors. Raise Misfit if any does not fit."""
        if NUMERIC_DATATYPES.get(column.dtype) != self.datatype:
            column = self._convert(column, None if column.dtype != object else str(self))
        self._check(column, column.shape[1:])
        return column

    def _convert(self, value: object, expected: str | None) -> Array:
        try:
            return to_array(value, self.datatype, expected)
        except Misfit:
            if self.digits and self.datatype == "STRING":
                return to_array(as_digits(value), self.datatype, expected)
            nulls = self.nullable and self.datatype in FLOATS
            if not (nulls or self.booleans or self.digits):
                raise
        numbers = as_numbers(from_digits(value) if self.digits else value, self.booleans, nulls)
        return to_array(numbers, self.datatype, expected)

    def _check(self, array: Array, shape: tuple[int, ...]) -> None:
        if shape != self.shape and not self.accepts_shape(shape):
            batched = bool(self.shape) and self.accepts_shape(shape[1:])
            advice = "; an item has no batch axis, so give each row as an item" if batched else ""
            raise Misfit(f"expected shape {list(self.shape)}, got {list(shape)}{advice}")
        # Zero means the same whether the offset is dropped or applied.
        if self.datatype == "DATETIME" and self.dtype and not self.zone:
            offsets = datetimes.take_apart(array.ravel().tolist()).offset
            if (np.abs(offsets) > 0).any():
                raise Misfit("the model was trained on times with no zone; leave the offset out")
        if self.min is None and self.max is None:
            return
        if self.nullable and self.datatype in FLOATS:
            array = array[~np.isnan(array)]
        if not array.size:
            return
        low, high = self.min, self.max
        if self.datatype in FLOATS:
            if not np.isfinite(array).all():
                raise Misfit("NaN and infinities are not allowed where there are bounds")
            # Bounds round as values do, so that 0.1 passes a maximum of 0.1.
            with np.errstate(over="ignore"):
                low, high = (b if b is None else float(array.dtype.type(b)) for b in (low, high))
        if low is not None and array.min().item() < low:
            raise Misfit(f"{array.min()!s} is below the minimum, {self.min}")
        if high is not None and array.max().item() > high:
            raise Misfit(f"{array.max()!s} is above the maximum, {self.max}")


class Signature(Options, frozen=True, dict=True):
    """Declares the names, datatypes and shapes of an item's inputs and outputs, and its parameters.

    With `any_parameters`, parameters that are not declared pass unchecked.
    """

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    parameters: tuple[ParameterSpec, ...] = ()
    any_parameters: bool = False
    # Further outputs, which are computed only for a caller who names them.
    on_request: tuple[TensorSpec, ...] = ()

    def __post_init__(self) -> None:
        for kind in ("inputs", "outputs", "parameters"):
            for name, count in Counter(spec.name for spec in getattr(self, kind)).items():
                if count > 1:
                    raise ValueError(f"{count} {kind} are named {name!r}")
        for name, count in Counter(spec.model_name for spec in self.inputs).items():
            if count > 1:
                raise ValueError(f"{count} inputs feed the tensor {name!r}")
        for spec in self.inputs + self.outputs:
            if spec.columns and len(spec.shape) > 1:
                raise ValueError(f"{spec.name!r} has columns, so it must be a vector")
        for spec in self.outputs:
            if spec.default is not None:
                raise ValueError(f"the output {spec.name!r} cannot have a default")

    @cached_property
    def all_outputs(self) -> tuple[TensorSpec, ...]:
        """Return every output that a request may name."""
        return self.outputs + self.on_request

    @cached_property
    def input_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.inputs)

    @cached_property
    def datetime_outputs(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.outputs if spec.datatype == "DATETIME")

    def respell(self, given: Mapping[str, T]) -> Mapping[str, T]:
        """Rename keys that differ from an input's name only by spaces and underscores.

        LightGBM saves `floor area` as `floor_area`, and callers may use either.
        """
        if self.input_names.issuperset(given):
            return given
        spelled = dict(given)
        for name in given:
            own = self._by_underscored.get(str(name).replace(" ", "_"), ())
            if len(own) == 1 and own[0] not in spelled:
                spelled[own[0]] = spelled.pop(name)
        return spelled

    @cached_property
    def _by_underscored(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for spec in self.inputs:
            names.setdefault(spec.name.replace(" ", "_"), []).append(spec.name)
        return names
