"""Reads Parquet a few pages at a time, however large its row groups are."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import types

from batchline.codecs.files.table_layout import TableHeader, TableLayout
from batchline.core.data.columns import check_width
from batchline.core.errors import BadRequest
from inference.jobs.readers.numbers import numeric_share
from inference.jobs.readers.rows import Chunk, Reading, Rows, rows_per_chunk
from inference.jobs.readers.tables import TableReader, decoded, is_number

_SAMPLE_ROWS = 16


def read(path: Path, reading: Reading) -> Rows:
    file = pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
    check_width(file.metadata.num_columns)
    sample = next(file.iter_batches(_SAMPLE_ROWS, use_threads=False), None)
    if sample is None:
        return Rows(0, [], iter(()))
    columns = [decoded(column) for column in sample.columns]
    numeric = [
        numeric_share(filter(None, column.to_pylist()))
        # Numbers that are saved as text count only if too few columns are of numeric types.
        / 4
        if types.is_string(column.type) or types.is_large_string(column.type)
        else float(is_number(column.type))
        for column in columns
    ]
    layout = reading.lay_out(TableHeader(sample.schema.names, numeric))
    for name in (layout.names[column] for column in layout.used):
        if sample.schema.get_field_index(name) < 0:
            raise BadRequest(f"several columns are named {name[:40]!r}; rename all but one")
    # A dictionary can make the stored size far smaller than the rows are, so the sample counts too.
    row_bytes = sum(columns[column].nbytes for column in layout.used) / len(sample)
    return Rows(file.metadata.num_rows, layout.notes, _chunks(file, layout, reading, row_bytes))


def _chunks(
    file: pq.ParquetFile, layout: TableLayout, reading: Reading, row_bytes: float
) -> Iterator[Chunk]:
    reader, used = TableReader(layout, reading), layout.used
    names = [layout.names[column] for column in used]
    with file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = rows_per_chunk(max(row_bytes, group.total_byte_size / max(group.num_rows, 1)))
            for batch in file.iter_batches(rows, [number], names, use_threads=False):
                columns = {at: batch.column(name) for at, name in zip(used, names, strict=True)}
                yield reader.chunk(columns, len(batch))
