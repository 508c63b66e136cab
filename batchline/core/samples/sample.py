"""Defines a training sample: an example's columns, a few of its rows, and summary statistics.

A sample is private. It is never part of a config or of a `Version`, which anyone who may call or
view a model can read.
"""

import hashlib
from collections.abc import Collection
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from batchline.core.config.options import Options, parse_options
from batchline.core.data.columns import MAX_COLUMNS
from batchline.core.data.signature import TensorSpec
from batchline.core.errors import InvalidConfig

SAMPLE_FORMAT = 1
MAX_ROWS = 32

Count = Annotated[int, Meta(ge=0, le=2**53)]


class ColumnProfile(Options, frozen=True):
    """Summarizes one column, or one element of a vector."""

    # How many values were looked at, and how many of those are missing.
    count: Count
    missing: Count
    distinct: Count
    # What the next three describe: numbers, lengths of texts or lists, or seconds since 1970 UTC.
    measure: Literal["value", "length", "time"] | None = None
    mean: float | None = None
    std: float | None = None
    # Evenly spaced from the least to the greatest, both included.
    quantiles: tuple[float, ...] = ()
    # The commonest values with their counts. A rare value or a long text is never listed.
    top: tuple[tuple[str | int | float | bool, Count], ...] = ()


class TrainingRow(Options, frozen=True):
    """One row of an example, as plain JSON values. None is a missing value."""

    # In the example, counted from 0.
    position: Count
    cells: dict[str, Any]
    # What the model's own library gave for it, by output.
    answer: dict[str, Any] = {}
    # How a file spelled the cells that were read as something other than text.
    spelled: dict[str, str] = {}

    @property
    def place(self) -> str:
        """Name the row, for a message."""
        return f"example, row {self.position}"


class TrainingSample(Options, frozen=True):
    """Holds all that leaves the place where a model was trained, besides the model."""

    format: int
    columns: Annotated[tuple[TensorSpec, ...], Meta(min_length=1, max_length=MAX_COLUMNS)]
    # Of the whole example.
    row_count: Count = 0
    # False for an array or a list, whose columns have made-up names.
    named: bool = True
    # Whether the datatypes were guessed, as in a CSV, so that the model's own record comes first.
    guessed: bool = False
    rows: Annotated[tuple[TrainingRow, ...], Meta(max_length=MAX_ROWS)] = ()
    # By column: one profile for each element of a vector, or else one for all its values.
    profiles: dict[str, tuple[ColumnProfile, ...]] = {}

    def __post_init__(self) -> None:
        names = {column.name for column in self.columns}
        if len(names) < len(self.columns):
            raise ValueError("two columns have the same name")
        for row in self.rows:
            if row.cells.keys() != names:
                raise ValueError(f"row {row.position} does not have a cell for each column")

    @property
    def digest(self) -> str:
        """Return a digest that is the same for the same example.

        It leaves out the answers, whose last digits vary with a model's threads and the machine.
        """
        rows = tuple(replace(row, answer={}) for row in self.rows)
        return hashlib.sha256(msgspec.json.encode(replace(self, rows=rows))).hexdigest()

    def only(self, names: Collection[str]) -> "TrainingSample":
        """Return the sample with nothing left of its other columns."""

        def kept(by_column: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_column.items() if name in names}

        return replace(
            self,
            columns=tuple(column for column in self.columns if column.name in names),
            rows=tuple(replace(r, cells=kept(r.cells), spelled=kept(r.spelled)) for r in self.rows),
            profiles=kept(self.profiles),
        )

    def without_answers(self) -> "TrainingSample":
        return replace(self, rows=tuple(replace(row, answer={}) for row in self.rows))


def parse_sample(data: object) -> TrainingSample:
    """Check a sample that a client has sent."""
    if isinstance(data, dict) and data.get("format") != SAMPLE_FORMAT:
        problem = f"this server reads format {SAMPLE_FORMAT}; use a client of the same release"
        raise InvalidConfig(problem, "sample.format")
    return parse_options(data, TrainingSample, "sample")
