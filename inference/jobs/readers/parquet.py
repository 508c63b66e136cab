"""Reads Parquet a few pages at a time, however large its row groups are."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchline.codecs.files.table_layout import TableHeader
from batchline.core.errors import BadRequest
from inference.jobs.readers.dates import DateOrderFinder
from inference.jobs.readers.numbers import numeric_share
from inference.jobs.readers.parquet_parts import ParquetTable
from inference.jobs.readers.rows import Chunk, Reading, Rows
from inference.jobs.readers.tables import TableReader, date_columns, decoded, is_number

_SAMPLE_ROWS = 16


def read(path: Path, reading: Reading) -> Rows:
    table = ParquetTable(path, reading)
    if not table.count:
        return Rows(0, [], iter(()))
    names = table.schema.names
    once = [name for name, count in Counter(names).items() if count == 1]
    first = next(table.batches(once, most=_SAMPLE_ROWS))
    sample = dict(zip(once, map(decoded, first), strict=True))
    numeric = [
        _numeric(sample[name]) if name in sample else float(is_number(kind))
        for name, kind in zip(names, table.schema.types, strict=True)
    ]
    layout = reading.lay_out(TableHeader(names, numeric), lambda at: _as_ids(sample.get(names[at])))
    used = [names[column] for column in layout.used]
    if twice := [name for name in used if name not in sample]:
        raise BadRequest(f"several columns are named {twice[0][:40]!r}; rename all but one")
    table.check_columns([names[column] for column in sorted(layout.fed)])

    dates = DateOrderFinder(reading.options.date_order)
    for column in date_columns(layout):
        if _is_text(sample[names[column]]):
            start = 0
            for (texts,) in table.batches([names[column]]):
                dates.observe(column, decoded(texts), np.arange(start, start := start + len(texts)))
    reader = TableReader(layout, reading, date_orders=dates.decide(dict(enumerate(names))))
    # A dictionary can make the stored size far smaller than the rows are, so the sample counts too.
    row_bytes = sum(sample[name].nbytes / len(sample[name]) for name in used)

    # Spark stores times in UTC without saying so. An input with a zone would take them as local.
    zoned = [at for feed in layout.feeds if feed.spec.zone for at in feed.columns]
    in_utc = [at for at in zoned if names[at] in table.int96 and not sample[names[at]].type.tz]

    def chunks() -> Iterator[Chunk]:
        for columns in table.batches(used, row_bytes):
            by_position = dict(zip(layout.used, columns, strict=True))
            by_position |= {at: pc.assume_timezone(by_position[at], "UTC") for at in in_utc}
            yield reader.chunk(by_position, len(columns[0]))

    return Rows(table.count, [*table.notes, *layout.notes, *dates.notes], chunks())


def _is_text(column: pa.Array) -> bool:
    return bool(types.is_string(column.type) or types.is_large_string(column.type))


def _as_ids(column: pa.Array | None) -> list[object]:
    """Return a column's cells if it is of a type that ids have, and otherwise a null."""
    if column is None or not (_is_text(column) or types.is_integer(column.type)):
        return [None]
    return list(column.to_pylist())


def _numeric(column: pa.Array) -> float:
    if _is_text(column):
        # Numbers that are saved as text count only if too few columns are of numeric types.
        return numeric_share(filter(None, column.to_pylist())) / 4
    return float(is_number(column.type))
