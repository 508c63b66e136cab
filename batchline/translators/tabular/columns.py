"""Encodes one column of a table, from what callers send to what the model takes."""

import math
from typing import Any

from batchline.core.data.columns import NA_VALUES
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, TEXTS, Datatype, Misfit, Tensors
from batchline.core.errors import InvalidConfig, InvalidInput
from batchline.translators.model import bad_option
from batchline.translators.options import Column


class ColumnEncoder:
    """Reads one column from items, and encodes it for the model's input `target`.

    With `shared`, that input is a row of numbers which other columns fill too.
    """

    def __init__(self, column: Column, target: TensorSpec, shared: bool) -> None:
        self.column, self.target = column, target
        self.width = len(column.categories) if column.one_hot else 1
        self._as_text = target.datatype in TEXTS
        self._codes = {category: code for code, category in enumerate(column.categories)}
        datatype: Datatype = column.datatype or target.datatype
        if column.categories and not column.datatype:
            datatype = "STRING" if isinstance(column.categories[0], str) else "INT64"
        if self._as_text != (datatype in TEXTS) and (self._as_text or not column.categories):
            raise self._bad(f"{datatype} cannot feed {target.name}, which takes {target.datatype}")
        if self._as_text and column.one_hot:
            raise self._bad(f"one_hot gives numbers, but {target.name} takes text")

        plain = TensorSpec(column.name, datatype, ())
        try:
            # Converted as callers' values are, so that 0.1 equals 0.1 in FP32.
            self._missing = {plain.fit(value).item() for value in column.missing}
            for category in column.categories:
                plain.fit(category)
            self._fill = column.fill
            if column.fill is not None and datatype != "BOOL":
                self._fill = plain.fit(column.fill).item()
        except Misfit as error:
            raise self._bad(f"missing, fill and categories must fit the column: {error}") from error

        omits = not shared and (target.optional or target.default is not None)
        nullable = target.nullable and (target.datatype in FLOATS or not shared)
        self._optional = column.may_be_missing or omits
        # What the model gets for a missing value; None leaves its input out.
        self._absent: list[Any] | None = None
        if self._fill is not None:
            self._absent = self._encode(self._fill)
        elif column.one_hot:
            self._absent = [0] * self.width
        elif target.datatype in FLOATS and target.default is None:
            self._absent = [math.nan]
        elif (self._optional or column.unknown == "missing") and not (omits or nullable):
            raise self._bad(f"{target.datatype} has no NaN, so a missing value needs a fill")
        texts = {*target.not_missing, *column.categories} - self._missing
        self.spec = TensorSpec(
            column.name,
            datatype,
            (),
            optional=self._optional,
            nullable=nullable,
            not_missing=tuple(sorted(NA_VALUES & texts)),
            booleans=datatype not in {"BOOL", *TEXTS} and not column.categories,
            ignored=target.ignored,
        )

    def read(self, inputs: Tensors) -> list[Any] | None:
        """Return the model's `width` values for one item, or None to leave its input out."""
        name = self.column.name
        value = inputs[name].item() if name in inputs else None
        if value is None or value != value or value in self._missing:
            if not (self._optional or self.spec.nullable):
                raise InvalidInput("this column cannot be missing, got NaN", name)
            return self._absent
        if self._codes and value not in self._codes:
            if self.column.unknown == "missing":
                return self._absent
            known = ", ".join(map(str, self.column.categories[:20]))
            more = f" and {len(self._codes) - 20} more" if len(self._codes) > 20 else ""
            raise InvalidInput(f"unknown category; expected {known}{more}", name)
        return self._encode(value)

    def _encode(self, value: Any) -> list[Any]:
        if self._as_text:
            return [value]
        if self.column.one_hot:
            return [int(code == self._codes[value]) for code in range(self.width)]
        if self._codes:
            return [self._codes[value]]
        if self.target.datatype == "BOOL":
            return [bool(value)]
        return [int(value) if isinstance(value, bool) else value]

    def _bad(self, message: str) -> InvalidConfig:
        return bad_option("columns", f"column {self.column.name}: {message}")
