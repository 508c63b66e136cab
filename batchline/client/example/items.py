"""Turns all the rows of an example into items, matching its columns as registration does."""

from collections.abc import Sequence
from typing import Any

from batchline.client.example.reading import ExampleColumns, read_columns
from batchline.client.example.sampling import rows_to_read
from batchline.client.example.tables import as_rows, count_rows, row_width, take_rows
from batchline.core.data.signature import TensorSpec
from batchline.core.samples.matching import as_examples, named_by_position
from batchline.core.samples.sample import SAMPLE_FORMAT, TrainingRow, TrainingSample

MAX_CHECKED_ROWS = 10_000


def draw_rows(example: Any) -> tuple[ExampleColumns, Sequence[int]]:
    """Return the columns of an example in memory, or of rows drawn from it, and their positions."""
    whole = as_rows(example)
    positions = rows_to_read(count_rows(whole), row_width(whole), MAX_CHECKED_ROWS)
    return read_columns(take_rows(whole, positions)), positions


def as_inputs(table: ExampleColumns, inputs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    """Return each row as a caller would send it. Raise InvalidConfig if an input has no column."""
    columns = table.columns
    rows = tuple(
        TrainingRow(
            at,
            {column.spec.name: column.cell(at) for column in columns},
            spelled={c.spec.name: text for c in columns if c.spelled and (text := c.spelled[at])},
        )
        for at in range(len(columns[0].missing))
    )
    specs = tuple(column.spec for column in columns)
    whole = TrainingSample(SAMPLE_FORMAT, specs, named=table.named, rows=rows)
    whole = named_by_position(whole, [spec.name for spec in inputs])
    return [example.inputs for example in as_examples(whole, inputs)]
