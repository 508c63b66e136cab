"""Reading a file as a job would, with no server."""

import pyarrow as pa

from batchline.core.config.options import parse_options
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature
from batchline.core.errors import BatchlineError
from inference.jobs.options import JobOptions, format_of
from inference.jobs.readers import read_rows
from inference.jobs.readers.rows import Reading
from inference.jobs.results import render


def open_rows(path, inputs, limits=None, unpacked=2**30, takes=(), **options):
    signature = parse_options(
        {"inputs": inputs, "parameters": takes, "any_parameters": True}, Signature
    )
    options = JobOptions(input_format=format_of(path.name), **options)
    return read_rows(path, Reading(signature, options, limits or Limits(), unpacked))


def numbers_of(rows):
    """Each row's `row`, as its result has it."""
    tables = [render(chunk, chunk.items, 0, [], "parquet") for chunk in rows.chunks]
    return [number for table in tables for number in table["row"].to_pylist()]


def kept(path, inputs, **options):
    """The columns that CSV or Parquet results have between `row` and `status`, as lists."""
    rows = open_rows(path, inputs, **options)
    table = pa.concat_tables(render(c, c.items, 0, [], "parquet", "m@1") for c in rows.chunks)
    return table.select(range(1, table.column_names.index("status"))).to_pydict()


def read(path, inputs, **options):
    """For each row, its inputs as lists or the text of its error."""
    rows = open_rows(path, inputs, **options)
    found = [
        str(row) if isinstance(row, BatchlineError) else {n: a.tolist() for n, a in row.items()}
        for chunk in rows.chunks
        for row in chunk.items.rows()
    ]
    assert len(found) == rows.count
    return found
