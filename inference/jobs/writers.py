"""Tables of results, in order, to one file."""

from collections.abc import Iterator
from itertools import chain
from typing import IO

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from inference.jobs.options import OutputFormat
from inference.jobs.results import LINE

_GROUP_ROWS = 2**15
_GROUP_BYTES = 32 * 2**20


def write(tables: Iterator[pa.Table], form: OutputFormat, file: IO[bytes]) -> None:
    """There is at least one table. Memory holds one of them, or one row group of Parquet."""
    first = next(tables)
    tables = chain([first], tables)
    if form == "jsonl":
        for table in tables:
            file.writelines(table[LINE].to_pylist())
    elif form == "csv":
        with pyarrow.csv.CSVWriter(file, first.schema) as writer:
            for table in tables:
                writer.write_table(table)
    else:
        with pq.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
            for group in _row_groups(tables, first.slice(0, 0)):
                writer.write_table(group.combine_chunks())


def _row_groups(tables: Iterator[pa.Table], held: pa.Table) -> Iterator[pa.Table]:
    """Of a fixed length, so that the file does not show where the job was interrupted."""
    for table in tables:
        held = pa.concat_tables([held, table])
        while len(held) >= _GROUP_ROWS or (len(held) and held.nbytes >= _GROUP_BYTES):
            yield held.slice(0, _GROUP_ROWS)
            held = held.slice(min(_GROUP_ROWS, len(held)))
    if len(held):
        yield held
