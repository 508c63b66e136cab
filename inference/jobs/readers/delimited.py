"""Reads CSV and other delimited text. Each cell is read as text, and the signature types it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from batchline.codecs.files.table_layout import TableHeader, TableLayout
from batchline.core.data.tensors import TEXTS, Array
from batchline.core.errors import InvalidInput
from inference.jobs.readers.header import CsvHeader, find_header
from inference.jobs.readers.numbers import NotationFinder, numeric_share
from inference.jobs.readers.records import records
from inference.jobs.readers.rows import CHUNK_BYTES, Chunk, Reading, Rows, note_empty_rows
from inference.jobs.readers.tables import TableReader

_LEAST_BLOCK_BYTES = 2**18


class _RowBlock(NamedTuple):
    """Some non-empty rows, with each one's index among all the rows of the file."""

    columns: dict[int, pa.Array]
    indexes: Array
    ragged: dict[int, InvalidInput]


def read(path: Path, reading: Reading) -> Rows:
    """Read a delimited file twice: to count its rows and find its notation, then to parse it."""
    header = find_header(path, reading.signature)
    numeric = [numeric_share(row[at] for row in header.sample) for at in range(len(header.names))]
    layout = reading.lay_out(TableHeader(header.names, numeric, header.dialect.headed))

    # A first pass counts the rows, and finds what would make their results wrong before any is run.
    numbers = [
        at for feed in layout.feeds if feed.spec.datatype not in TEXTS for at in feed.columns
    ]
    finder = NotationFinder(reading.options.decimal, header.dialect.delimiter)
    count = last = 0
    for block in _blocks(path, header, layout, numbers):
        finder.observe(((header.names[at], block.columns[at]) for at in numbers), block.indexes)
        count, last = count + len(block.indexes), int(block.indexes[-1])
    notation = finder.decide()
    reader = TableReader(layout, reading, notation)

    def chunks() -> Iterator[Chunk]:
        for columns, indexes, ragged in _blocks(path, header, layout, layout.used):
            yield reader.chunk(columns, len(indexes), ragged, indexes)

    notes = [*header.notes, *layout.notes, *note_empty_rows(count, last)]
    notes += ["numbers are read with a decimal comma"] if notation.mark == "," else []
    return Rows(count, notes, chunks())


def _blocks(
    path: Path, header: CsvHeader, layout: TableLayout, wanted: list[int]
) -> Iterator[_RowBlock]:
    takes_text = any(feed.spec.datatype in TEXTS for feed in layout.feeds)
    # Each column of a block costs a call, so a block of a wide table must hold many rows too.
    full = min(max(header.dialect.width * 2**12, _LEAST_BLOCK_BYTES), CHUNK_BYTES)
    texts: list[str] = []
    indexes: list[int] = []
    ragged: dict[int, InvalidInput] = {}
    size = count = 0
    for run, fault in records(path, header.lines, header.dialect, takes_text):
        count += len(run)
        if not run[0]:
            continue
        if fault:
            ragged[len(texts)] = InvalidInput(fault)
        texts += run
        indexes += range(count - len(run), count)
        if (size := size + sum(map(len, run))) >= full:
            yield _RowBlock(_parse(texts, header, wanted), np.array(indexes), ragged)
            texts, indexes, ragged, size = [], [], {}, 0
    if texts:
        yield _RowBlock(_parse(texts, header, wanted), np.array(indexes), ragged)


def _parse(texts: list[str], header: CsvHeader, wanted: list[int]) -> dict[int, pa.Array]:
    if not wanted:
        return {}
    # Arrow would drop a byte-order mark from the first cell, were it not for an empty line.
    data = "".join(["\n", *texts]).encode()
    names = [str(at) for at in range(header.dialect.width)]
    types = dict.fromkeys((names[at] for at in wanted), pa.large_string())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=header.dialect.delimiter, newlines_in_values=True),
        # Arrow builds a table of the `null_values` for every column, though text has no use for it.
        pyarrow.csv.ConvertOptions(column_types=types, include_columns=[*types], null_values=[]),
    )
    assert len(table) == len(texts)
    return {
        int(name): column.combine_chunks()
        for name, column in zip(types, table.columns, strict=True)
    }
