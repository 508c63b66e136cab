"""Reads the rows of an optimization's data, as a job would or else as an example is read.

Nothing that it returns or raises quotes a cell, or a column's name, which in a file with no header
is a cell too.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from django.conf import settings

from batchline.client.example.files import FileToSample
from batchline.client.example.items import MAX_CHECKED_ROWS, as_inputs
from batchline.core.data.checks import check_rows, listed
from batchline.core.data.items import Block, Items, without
from batchline.core.data.signature import Signature
from batchline.core.errors import BadRequest, BatchlineError, InvalidConfig, TooLarge
from inference.jobs.example import columns_of_file
from inference.jobs.options import format_of, read_options
from inference.jobs.readers import read_rows
from inference.jobs.readers.rows import Chunk, Reading

# Rows are drawn evenly from this many at the start of a file.
_MAX_READ_ROWS = 1_000_000
_MAX_CELLS = 1_000_000
_MAX_BYTES = 256 * 2**20
_MAX_NAMED = 10


@dataclass
class DataRows:
    """The rows that were taken from a file, under their numbers in it, counted from 1."""

    blocks: list[Block] = field(default_factory=list)
    # The rows that do not fit the signature, each with the input at fault if that is known.
    bad: dict[int, str] = field(default_factory=dict)
    # How many rows the file has, if some were left unchecked.
    drawn_from: int = 0

    def notes(self) -> list[str]:
        """Return what the report should say of the file."""
        taken = sum(map(len, self.blocks))
        said = [f"{taken:,} of the data's {self.drawn_from:,} rows were drawn."] * bool(
            self.drawn_from
        )
        if self.bad:
            said.append(f"These rows of the data do not fit the signature: {name_rows(self.bad)}.")
        return said


def name_rows(faults: Mapping[int, str]) -> str:
    """Name the first rows by their numbers, each with the place of its fault if there is one."""
    first = sorted(faults)[:_MAX_NAMED]
    more = f" and {len(faults) - len(first):,} more" if len(faults) > len(first) else ""
    return ", ".join(f"{row} ({faults[row]})" if faults[row] else str(row) for row in first) + more


def read_data(path: Path, given: Mapping[str, str], signature: Signature) -> DataRows:
    """Return a file's rows as items. `given` holds its `name`, and the options to read it with."""
    options = {key: value for key, value in given.items() if key != "name"}
    name = given["name"]
    is_array = name.lower().endswith(".npy")
    try:
        kind = "npz" if is_array else format_of(name, "data")
    except BadRequest as error:
        raise BadRequest(error.message.removesuffix(", or give its input format"), "data") from None
    job = read_options(options | {"input_format": kind})
    unpacked = settings.BATCHLINE_MAX_UNPACKED_BYTES
    try:
        reading = Reading(signature, job, settings.BATCHLINE_LIMITS, unpacked, path.parent, False)
        rows = _read_as_job(path, reading)
    except BadRequest as refusal:
        try:
            rows = _read_as_example(
                FileToSample(str(path), name, True, options, unpacked), signature
            )
        except BatchlineError as error:
            raise _without_values(error if is_array else refusal, signature) from None
    if not rows.blocks:
        raise BadRequest(f"no row fits the signature: see rows {name_rows(rows.bad)}", "data")
    return rows


def _read_as_job(path: Path, reading: Reading) -> DataRows:
    try:
        file = read_rows(path, reading)
        most = min(MAX_CHECKED_ROWS, _MAX_CELLS // len(reading.signature.inputs))
        step = math.ceil(min(file.count, _MAX_READ_ROWS) / most)
        rows, start, size = DataRows(drawn_from=file.count if step > 1 else 0), 0, 0
        for chunk in file.chunks:
            if start >= _MAX_READ_ROWS or size >= _MAX_BYTES:
                rows.drawn_from = file.count
                break
            places = np.arange(start, start + len(chunk))
            items = chunk.items
            items.blocks = without(items.blocks, set(np.flatnonzero(places % step).tolist()))
            numbers = places if chunk.indexes is None else chunk.indexes
            _add(rows, items, (numbers + 1).tolist(), reading.signature)
            start, size = start + len(chunk), size + Chunk(items).tensor_bytes()
    except TooLarge as error:
        raise TooLarge(error.message, "data") from None
    return rows


def _read_as_example(asked: FileToSample, signature: Signature) -> DataRows:
    table, positions, count = columns_of_file(asked)
    rows = DataRows(drawn_from=count if len(positions) < count else 0)
    items = check_rows(signature, as_inputs(table, signature.inputs))
    _add(rows, items, [position + 1 for position in positions], signature)
    return rows


def _add(rows: DataRows, items: Items, numbers: list[int], signature: Signature) -> None:
    rows.blocks += [
        Block([numbers[at] for at in b.indexes], b.tensors, b.parameters) for b in items.blocks
    ]
    for at, error in items.errors.items():
        name = (error.path or "").removeprefix("inputs.")
        rows.bad[numbers[at]] = name if name in signature.input_names else ""


def _without_values(error: BatchlineError, signature: Signature) -> BadRequest:
    """Say where a file's fault is, and of what kind. The reader's own message may quote cells."""
    text = error.message
    if text == "the file has no rows":
        return BadRequest(text, "data")
    if option := re.search(r"option `(sheet|encoding|decimal|date_order)`", text):
        problem = f"it cannot be read without the right option `{option[1]}`"
    elif isinstance(error, InvalidConfig) or text.startswith("missing column"):
        wanted = [
            n for spec in signature.inputs if spec.required for n in spec.columns or [spec.name]
        ]
        problem = f"it needs a column for each of {listed(wanted)}"
    elif text.startswith(("the file is one JSON list", "expected one JSON object a line")):
        problem = "it must be JSON Lines, with one row on each line"
    else:
        problem = "it is damaged, or is not a table of the kind that its name says"
    place = f", {found[0]}" if (found := re.match(r"(row|line) \d+", text)) else ""
    more = "`batchline predict` on this file gives the whole reason, which may quote it"
    return BadRequest(f"{problem}; {more}", f"data{place}")
