"""Reads CSV and other delimited text. Each cell is read as text, and the signature types it."""

import codecs
import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from batchline.codecs.files.table_layout import TableHeader
from batchline.core.data.tensors import TEXTS, Array
from batchline.core.errors import InvalidInput
from inference.jobs.readers.dates import DateOrderFinder
from inference.jobs.readers.header import CsvHeader, find_header
from inference.jobs.readers.numbers import NotationFinder, looks_numeric, numeric_share
from inference.jobs.readers.plain import starts_with
from inference.jobs.readers.records import records
from inference.jobs.readers.rows import (
    CHUNK_BYTES,
    Chunk,
    OutputDialect,
    Reading,
    Rows,
    note_empty_rows,
)
from inference.jobs.readers.tables import TableReader, date_columns

_LEAST_BLOCK_BYTES = 2**18
# A number whose point cannot separate thousands.
_POINTED = re.compile(r"-?[0-9]+\.([0-9]{1,2}|[0-9]{4,})")
_TOTAL = re.compile(r"(grand )?(totals?|totale|totaal|sum|summe|gesamt):?", re.IGNORECASE)
_UNCOMPUTED = (
    "the cell is empty, and may be a formula that was never computed; open the workbook in a "
    "spreadsheet and save it"
)


class _RowBlock(NamedTuple):
    """Some non-empty rows, with each one's index among all the rows of the file."""

    columns: dict[int, pa.Array]
    indexes: Array
    ragged: dict[int, InvalidInput]


def read(path: Path, reading: Reading, is_sheet: bool = False, lacks_values: bool = False) -> Rows:
    """Read a delimited file twice: to count its rows and find its notation, then to parse it.

    If a sheet `lacks_values` of its formulas, an empty cell is not known to be a missing value.
    """
    options, header = reading.options, find_header(path, reading.signature, is_sheet)
    numeric = [numeric_share(header.cells(at)) for at in range(len(header.names))]
    table = TableHeader(header.names, numeric, header.dialect.headed)
    layout = reading.lay_out(table, header.cells if table.headed else None)
    takes_text = any(feed.spec.datatype in TEXTS for feed in layout.feeds)

    # A first pass counts the rows, and finds what would make their results wrong before any is run.
    numbers = [
        at for feed in layout.feeds if feed.spec.datatype not in TEXTS for at in feed.columns
    ]
    finder = NotationFinder(options.decimal, header.dialect.delimiter, is_sheet)
    dated, dates = date_columns(layout), DateOrderFinder(options.date_order)
    count = last = 0
    for block in blocks(path, header, [*numbers, *dated], takes_text):
        finder.observe(((header.names[at], block.columns[at]) for at in numbers), block.indexes)
        for at in dated:
            dates.observe(at, block.columns[at], block.indexes)
        count, last = count + len(block.indexes), int(block.indexes[-1])
    notation, orders = finder.decide(), dates.decide(dict(enumerate(header.names)))
    reader = TableReader(layout, reading, notation, orders, is_sheet)

    def chunks() -> Iterator[Chunk]:
        for columns, indexes, ragged in blocks(path, header, layout.used, takes_text):
            for at in sorted(layout.fed) if lacks_values else ():
                for row in pc.indices_nonzero(pc.equal(columns[at], "")).to_pylist():
                    ragged.setdefault(row, InvalidInput(_UNCOMPUTED, header.names[at][:256]))
            yield reader.chunk(columns, len(indexes), ragged, indexes)

    notes = [*header.notes, *layout.notes, *dates.notes, *note_empty_rows(count, last)]
    notes += ["numbers are read with a decimal comma"] if notation.mark == "," else []
    dialect = _output_dialect(header, finder.mark, starts_with(path, codecs.BOM_UTF8))
    marked = dialect.marked or is_sheet or bool(options.encoding)
    return Rows(count, notes, chunks(), dialect._replace(marked=marked))


def _output_dialect(header: CsvHeader, mark: str | None, marked: bool) -> OutputDialect:
    """Return the dialect for the results of a file with semicolons or decimal commas."""
    delimiter = header.dialect.delimiter
    if delimiter != ";" and mark != ",":
        return OutputDialect()
    # Where no number that the model takes shows the mark, another column may.
    if not mark:
        cells = (cell for row in header.sample for cell in row)
        mark = "." if any(map(_POINTED.fullmatch, cells)) else ","
    return OutputDialect(delimiter if delimiter in "\t|" else ";", mark, marked)


def blocks(
    path: Path, header: CsvHeader, wanted: list[int], takes_text: bool
) -> Iterator[_RowBlock]:
    """Yield the `wanted` columns as text, a few megabytes at a time."""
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
        if size >= full:
            yield _RowBlock(_parse(texts, header, wanted), np.array(indexes), ragged)
            texts, indexes, ragged, size = [], [], {}, 0
        if fault:
            ragged[len(texts)] = InvalidInput(fault)
        texts += run
        indexes += range(count - len(run), count)
        size += sum(map(len, run))
    if texts:
        if _ends_with_totals(texts, header):
            ragged[len(texts) - 1] = InvalidInput(
                "the last row seems to hold totals; delete it or, if it does not, move it up"
            )
        yield _RowBlock(_parse(texts, header, wanted), np.array(indexes), ragged)


def _ends_with_totals(texts: list[str], header: CsvHeader) -> bool:
    """Return whether the last row begins with a word such as Total, as no row near it does."""

    def is_totals(text: str) -> bool:
        cells = map(str.strip, next(csv.reader([text], delimiter=header.dialect.delimiter)))
        return bool(_TOTAL.fullmatch(next(filter(None, cells), ""))) and any(
            map(looks_numeric, cells)
        )

    return len(header.sample) > 2 and is_totals(texts[-1]) and not any(map(is_totals, texts[:-1]))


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
