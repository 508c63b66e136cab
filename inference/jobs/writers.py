"""Joins tables of results into one JSON Lines, CSV or Parquet file."""

import codecs
from collections.abc import Iterator
from itertools import chain
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from inference.jobs.options import OutputFormat
from inference.jobs.readers.rows import OutputDialect
from inference.jobs.results import LINE

_COMMAS = OutputDialect()
_GROUP_ROWS = 2**15
_GROUP_BYTES = 32 * 2**20


def write(
    tables: Iterator[pa.Table],
    form: OutputFormat,
    file: IO[bytes],
    dialect: OutputDialect = _COMMAS,
) -> None:
    """Write the tables, of which there must be at least one, to `file` in order.

    Only one table, or one row group of Parquet, is in memory at a time.
    """
    first = next(tables)
    tables = chain([first], tables)
    if form == "jsonl":
        for table in tables:
            file.writelines(table[LINE].to_pylist())
    elif form == "csv":
        file.write(codecs.BOM_UTF8 if dialect.marked else b"")
        schema = _with_mark(first.slice(0, 0), dialect.decimal).schema
        options = pyarrow.csv.WriteOptions(delimiter=dialect.delimiter)
        with pyarrow.csv.CSVWriter(file, schema, write_options=options) as writer:
            for table in tables:
                writer.write_table(_with_mark(table, dialect.decimal))
    else:
        with pq.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
            for group in _row_groups(tables, first.slice(0, 0)):
                writer.write_table(group.combine_chunks())


def _with_mark(table: pa.Table, mark: str) -> pa.Table:
    """Write floats with a decimal mark that Arrow does not have."""
    if mark == ".":
        return table
    columns = [
        pc.replace_substring(column.cast(pa.string()), ".", mark)
        if pa.types.is_floating(column.type)
        else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)


def _row_groups(tables: Iterator[pa.Table], buffered: pa.Table) -> Iterator[pa.Table]:
    """Regroup rows by size, so that the file does not show where the job was interrupted."""
    for table in tables:
        buffered = pa.concat_tables([buffered, table])
        while len(buffered) >= _GROUP_ROWS or (len(buffered) and buffered.nbytes >= _GROUP_BYTES):
            yield buffered.slice(0, _GROUP_ROWS)
            buffered = buffered.slice(min(_GROUP_ROWS, len(buffered)))
    if len(buffered):
        yield buffered
