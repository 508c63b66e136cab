"""Makes the training sample of an example, with the answers of the model's own library."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from numbers import Number
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from batchline.client.example.choosing import choose_rows
from batchline.client.example.profiles import profile_columns
from batchline.client.example.reading import ExampleColumns, read_columns
from batchline.client.example.tables import as_rows, count_rows, row_width, take_rows
from batchline.client.frames import is_array
from batchline.client.saving import SavedModel
from batchline.core.data.values import to_plain
from batchline.core.errors import BadRequest, summarize
from batchline.core.samples.sample import SAMPLE_FORMAT, TrainingRow, TrainingSample

logger = logging.getLogger(__name__)

# A larger example is described from rows that are drawn from it with a fixed seed.
MAX_ROWS_READ, _MAX_CELLS_READ = 200_000, 10_000_000
# Objects such as images, each of which has to be encoded.
_MAX_OBJECTS_READ = 64
_PLAIN = (str, Number, Mapping, list, tuple, np.ndarray, np.generic, date, type(None))
# Of all rows with their answers. Fewer rows are kept if they are large.
_MAX_ROW_BYTES = 8 * 2**20
_MAX_ROW_ELEMENTS = 2**19
# How many rows are answered twice, to find the outputs that are random.
_REPEATED = 4

Answerer = Callable[[int], Mapping[str, Any]]


def sample_example(example: Any, model: SavedModel | None, keep_rows: bool) -> TrainingSample:
    """Return the sample of an example in memory. Without a `model`, its rows have no answers."""
    if model and model.inputs and isinstance(example, tuple) and all(map(is_array, example)):
        # These are a module's arguments, not rows.
        example = model.inputs(example)
    whole = as_rows(example)
    count = count_rows(whole)
    encoded = isinstance(whole, list) and not isinstance(whole[0], _PLAIN)
    positions = rows_to_read(
        count, row_width(whole), _MAX_OBJECTS_READ if encoded else MAX_ROWS_READ
    )
    rows = whole if len(positions) == count else take_rows(whole, positions)
    if model is None:
        return make_sample(read_columns(rows), positions, count, keep_rows)
    if model.inputs:
        table = read_columns(model.inputs(rows))
    else:
        table = read_columns(rows, model.columns, model.unread)
    return make_sample(
        table, positions, count, keep_rows, lambda at: model.answer(take_rows(rows, [at]))
    )


def rows_to_read(count: int, width: int, most: int = MAX_ROWS_READ) -> Sequence[int]:
    """Return the positions of the rows from which an example is described."""
    size = min(most, max(_MAX_CELLS_READ // max(width, 1), 8))
    if count <= size:
        return range(count)
    return sorted(np.random.default_rng(0).choice(count, size, replace=False).tolist())


def make_sample(
    table: ExampleColumns,
    positions: Sequence[int],
    row_count: int,
    keep_rows: bool,
    answer: Answerer | None = None,
) -> TrainingSample:
    """Return the sample of the columns that were read at `positions` of an example.

    Without `keep_rows` it holds only the columns' names and dtypes. `answer` runs the model on one
    of the rows that were read.
    """
    columns = table.columns
    specs = tuple(
        c.spec if keep_rows else replace(c.spec, categories=(), not_missing=()) for c in columns
    )
    sample = TrainingSample(SAMPLE_FORMAT, specs, named=table.named, guessed=table.guessed)
    if not keep_rows:
        return sample
    rows, room = [], _MAX_ROW_BYTES
    small = sum(abs(math.prod(spec.shape)) for spec in specs) <= _MAX_ROW_ELEMENTS
    chosen = choose_rows(columns) if small else []
    answers = _answers(chosen, positions, answer) if answer else {at: {} for at in chosen}
    for at, outputs in answers.items():
        row = TrainingRow(
            positions[at],
            {column.spec.name: column.cell(at) for column in columns},
            {name: to_plain(array) for name, array in outputs.items()},
            {c.spec.name: text for c in columns if c.spelled and (text := c.spelled[at])},
        )
        if (size := _size(row)) <= room:
            rows.append(row)
            room -= size
    if not rows:
        logger.warning("The example's rows are too large to send, so no answers are compared.")
    return replace(sample, row_count=row_count, rows=tuple(rows), profiles=profile_columns(columns))


def _size(row: TrainingRow) -> int:
    """Return a row's bytes as JSON, with more for each list, since a server limits those too."""
    try:
        text = msgspec.json.encode(row)
    except UnicodeError:
        raise BadRequest("it has text that is not valid Unicode", row.place) from None
    return len(text) + 32 * text.count(b"[")


def _answers(
    chosen: Sequence[int], positions: Sequence[int], answer: Answerer
) -> dict[int, dict[str, Any]]:
    """Run each row alone, as a caller may. Leave out rows that fail, and random outputs."""

    def run(at: int) -> dict[str, Any]:
        outputs = {name: np.asarray(value)[0, ...] for name, value in answer(at).items()}
        return {name: array for name, array in outputs.items() if array.size <= _MAX_ROW_ELEMENTS}

    answers, failures = {}, {}
    for at in chosen:
        try:
            answers[at] = run(at)
        except Exception as error:
            failures[positions[at]] = error
    for position, failure in list(failures.items())[:1]:
        cause = summarize(failure, 500)
        if not answers:
            problem = f"the model itself fails on this row alone ({cause})"
            raise BadRequest(problem, f"example, row {position}") from failure
        logger.warning("The model itself fails on row %d of the example (%s)", position, cause)
    random = {
        name
        for at in list(answers)[:_REPEATED]
        for name, array in run(at).items()
        if not _same(array, answers[at].get(name))
    }
    if random:
        logger.warning("Not compared, as it changes with each call: %s", ", ".join(sorted(random)))
    return {at: {n: a for n, a in row.items() if n not in random} for at, row in answers.items()}


def _same(first: Any, second: Any) -> bool:
    if second is None or first.shape != second.shape:
        return False
    if first.dtype.kind == "f":
        # A forest that runs in threads adds up its trees in any order.
        return bool(np.allclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True))
    return bool(to_plain(first) == to_plain(second))
