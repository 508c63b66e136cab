"""CSV and its kin. Every cell is read as text, so that the signature decides its type."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.tensors import TEXTS
from inference.jobs.readers.header import MAX_ROW_BYTES, Header, find_header
from inference.jobs.readers.layout import Layout, lay_out
from inference.jobs.readers.numbers import DecimalMark, numeric_share
from inference.jobs.readers.rows import Chunk, Reading, Rows
from inference.jobs.readers.tables import TableReader

# Arrow reads 32 blocks ahead and needs a row to fit in one, so the smallest that does is used.
_BLOCK_BYTES = (2**18, 2**20, 2**22, MAX_ROW_BYTES)
# In a row. They wait as Python objects until Arrow comes to a regular one.
_MAX_RAGGED_ROWS = 100_000

# Some rows, and the errors of those that have too many or too few cells.
Block = tuple[pa.RecordBatch, dict[int, InvalidInput]]


def read(path: Path, reading: Reading) -> Rows:
    header = find_header(path, reading.signature)
    width = len(header.names)
    numeric = [numeric_share(row[column] for row in header.sample) for column in range(width)]
    layout = lay_out(reading.signature, reading.options, header.names, numeric)
    if header.offset >= path.stat().st_size:
        return Rows(0, [], iter(()))
    # Each column of a block costs a call, so a block of a wide table must hold many rows too.
    for size in [size for size in _BLOCK_BYTES if size >= min(width * 2**12, 2**22)]:
        decimal = DecimalMark(reading.options.decimal, header.delimiter)
        try:
            count = _survey(path, header, size, layout, decimal)
            break
        except pa.ArrowInvalid as error:
            if "straddl" not in str(error):
                raise
    else:
        _check_quotes(path, header)
        raise TooLarge(f"a row is longer than {MAX_ROW_BYTES} bytes; use Parquet or JSON Lines")
    mark = decimal.decide()
    reader, used = TableReader(layout, reading, mark), layout.used

    def chunks() -> Iterator[Chunk]:
        for batch, ragged in _blocks(path, header, size):
            yield reader.chunk({at: batch.column(at) for at in used}, len(batch), ragged)

    notes = ["numbers are read with a decimal comma"] if mark == "," else []
    return Rows(count, [*header.notes, *layout.notes, *notes], chunks())


def _survey(path: Path, header: Header, size: int, layout: Layout, decimal: DecimalMark) -> int:
    """Count the rows, and find what would make their results wrong before any is run."""
    numeric = [
        at for feed in layout.feeds if feed.spec.datatype not in TEXTS for at in feed.columns
    ]
    count, spans_lines = 0, False
    for batch, _ in _blocks(path, header, size):
        decimal.observe(((header.names[at], batch.column(at)) for at in numeric), count + 1)
        count += len(batch)
        spans_lines = spans_lines or any(map(_has_line_break, batch.columns))
    if spans_lines:
        _check_quotes(path, header)
    return count


def _has_line_break(column: pa.Array) -> bool:
    text = (column.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return b"\n" in text or b"\r" in text


def _check_quotes(path: Path, header: Header) -> None:
    """Arrow lets a stray quote swallow the rows that follow it; Python's reader notices."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = islice(file, header.lines, None)
        reader, ended = csv.reader(lines, delimiter=header.delimiter, strict=True), 0
        try:
            for _ in reader:
                ended = reader.line_num
        except csv.Error as error:
            raise BadRequest(
                f"line {header.lines + ended + 1}: a quote is not closed at the end of its cell "
                f'({error}); inside quotes, write " as ""'
            ) from None


def _blocks(path: Path, header: Header, size: int) -> Iterator[Block]:
    """Every row that holds anything, in order."""
    schema = pa.schema([(str(at), pa.large_string()) for at in range(len(header.names))])
    # Arrow leaves ragged rows out, and tells their numbers, counted from 1.
    aside: deque[tuple[int, str]] = deque()

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        aside.append((row.number, row.text))
        return "skip" if len(aside) < _MAX_RAGGED_ROWS else "error"

    passed = 0

    def restored(batch: pa.RecordBatch) -> Iterator[Block]:
        nonlocal passed
        ragged: dict[int, str] = {}
        while aside and aside[0][0] - 1 - passed <= len(batch) + len(ragged):
            number, text = aside.popleft()
            ragged[number - 1 - passed] = text
        passed += len(batch) + len(ragged)
        batch, errors = _without_empty(*_with_ragged(batch, ragged, header.delimiter))
        if len(batch):
            yield batch, errors

    with pa.OSFile(str(path)) as file:
        file.seek(header.offset)
        reader = pyarrow.csv.open_csv(
            file,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=size, column_names=schema.names),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=set_aside
            ),
            pyarrow.csv.ConvertOptions(column_types=schema),
        )
        for batch in reader:
            yield from restored(batch)
        yield from restored(pa.RecordBatch.from_pylist([], schema))


def _with_ragged(batch: pa.RecordBatch, ragged: dict[int, str], delimiter: str) -> Block:
    """Put them back in their places, cut or padded, so that their ids and kept cells show."""
    if not ragged:
        return batch, {}
    width, errors, rows = batch.num_columns, {}, []
    for at, text in ragged.items():
        cells = next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), [])
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            errors[at] = InvalidInput(f"the row has {len(cells)} cells; the header has {width}")
        rows.append((cells + [""] * width)[:width])
    is_ragged = np.zeros(len(batch) + len(rows), bool)
    is_ragged[list(ragged)] = True
    order = np.where(is_ragged, len(batch) + is_ragged.cumsum(), (~is_ragged).cumsum()) - 1
    columns = [
        pa.concat_arrays([column, pa.array(cells, column.type)]).take(order)
        for column, cells in zip(batch.columns, zip(*rows, strict=True), strict=True)
    ]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema), errors


def _without_empty(batch: pa.RecordBatch, errors: dict[int, InvalidInput]) -> Block:
    empty = np.ones(len(batch), bool)
    for column in batch.columns:
        empty &= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0
        if batch.num_columns == 1:
            # "" is how a lone empty cell is written, to tell it from an empty line.
            empty &= pc.binary_length(column).to_numpy() > 0
        if not empty.any():
            return batch, errors
    before = empty.cumsum()
    moved = {at - int(before[at]): error for at, error in errors.items() if not empty[at]}
    return batch.filter(pa.array(~empty)), moved
