"""Defines what every reader takes and returns, and how large its chunks are."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import pyarrow as pa

from batchline.codecs.files.table_layout import TableHeader, TableLayout, lay_out
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Array
from inference.jobs.options import JobOptions
from inference.jobs.readers.keeping import EVERY_COLUMN, ColumnSample, id_columns

T = TypeVar("T")

CHUNK_ROWS = 4096
CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Reading:
    """The signature, job options and limits with which a file is read."""

    signature: Signature
    options: JobOptions
    limits: Limits
    max_unpacked_bytes: int
    # A folder for unpacked copies; by default the system's.
    scratch: Path | None = None
    # Whether columns that are ids are kept, if the options name none.
    keeps_ids: bool = True
    # The column of an evaluation's labels, which may feed no input.
    label: str = ""

    @property
    def keeps_all(self) -> bool:
        return EVERY_COLUMN in self.options.keep

    @property
    def kept_by_name(self) -> list[str]:
        return [name for name in self.options.keep if name != EVERY_COLUMN]

    def scratch_file(self, name: str) -> Path:
        assert self.scratch
        return self.scratch / name

    def lay_out(self, table: TableHeader, sample: ColumnSample | None = None) -> TableLayout:
        """Match the columns to the inputs. Only a column that is kept by name affects the match.

        Without a `sample`, no column is kept as an id.
        """
        options, named = self.options, self.kept_by_name
        layout = lay_out(self.signature, table, options.columns, named, self.label)
        if self.keeps_all:
            layout.kept = list(range(len(table.names)))
        elif self.keeps_ids and sample and not named and (ids := id_columns(layout, sample)):
            layout.kept = ids
            layout.notes.append(f"columns that are kept, to tell the rows by: {layout.listed(ids)}")
        return layout


class OutputDialect(NamedTuple):
    """How results are written as CSV, so that the spreadsheet that saved the input reads them."""

    delimiter: str = ","
    decimal: str = "."
    # Without a byte-order mark, Excel does not read a file as UTF-8.
    marked: bool = False


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a file, as checked items, with their ids and kept columns.

    `items` numbers the rows from 0. A null id stands for the row's index.
    """

    items: Items
    ids: pa.Array | None = None
    kept: dict[str, pa.Array] = field(default_factory=dict)
    # Whether each kept cell is the text of a JSON value.
    kept_is_json: bool = False
    # Each row's index in its file, if the format can have empty rows, which are skipped but count.
    indexes: Array | None = None

    def __len__(self) -> int:
        return self.items.count

    def slice(self, start: int, stop: int) -> "Chunk":
        if start == 0 and stop >= len(self):
            return self
        stop = min(stop, len(self))
        errors = {i - start: error for i, error in self.items.errors.items() if start <= i < stop}
        items = Items(stop - start, [], errors)
        for block in self.items.blocks:
            first, last = bisect_left(block.indexes, start), bisect_left(block.indexes, stop)
            if first < last:
                some = block.slice(first, last)
                some.indexes = [index - start for index in some.indexes]
                items.blocks.append(some)
        ids = None if self.ids is None else self.ids[start:stop]
        kept = {name: column[start:stop] for name, column in self.kept.items()}
        indexes = None if self.indexes is None else self.indexes[start:stop]
        return Chunk(items, ids, kept, self.kept_is_json, indexes)

    def tensor_bytes(self) -> int:
        return sum(
            sum(map(len, array.flat)) if array.dtype == object else array.nbytes
            for block in self.items.blocks
            for array in block.tensors.values()
        )


@dataclass(frozen=True)
class Rows:
    """A file's row count and its lazily read chunks. `notes` tell the user how it was read."""

    count: int
    notes: list[str]
    chunks: Iterator[Chunk]
    dialect: OutputDialect = field(default_factory=OutputDialect)


def note_empty_rows(count: int, last_index: int) -> list[str]:
    """Return a note on the empty rows before the last of the `count` others, if there are any."""
    skipped = last_index + 1 - count
    return [f"empty rows that are skipped, and keep their numbers: {skipped}"] if skipped else []


def rows_per_chunk(row_bytes: float) -> int:
    """Return how many rows a chunk holds: a power of two, so that it divides into full batches."""
    most = int(min(CHUNK_BYTES / max(row_bytes, 1), CHUNK_ROWS))
    return 1 << max(most.bit_length() - 1, 0)


def in_chunks(rows: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Group rows of varying size into chunks. A row larger than a chunk stands alone."""
    chunk: list[T] = []
    size = 0
    for row in rows:
        added = size_of(row)
        if chunk and (len(chunk) == CHUNK_ROWS or size + added > CHUNK_BYTES):
            yield chunk
            chunk, size = [], 0
        chunk.append(row)
        size += added
    if chunk:
        yield chunk
