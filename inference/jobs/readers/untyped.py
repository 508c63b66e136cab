"""Reads a table for which there is no signature yet, such as a model's example.

A column of text gets the type with which a job would read every one of its cells.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data import datetimes
from batchline.core.data.columns import NA_VALUES
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Datatype, Misfit
from batchline.core.errors import BadRequest
from inference.jobs.options import JobOptions
from inference.jobs.readers import dates, delimited, jsonl, numbers, opened, workbooks
from inference.jobs.readers.header import find_header
from inference.jobs.readers.keeping import distinct_names
from inference.jobs.readers.parquet_parts import ParquetTable
from inference.jobs.readers.rows import Reading

_MAX_TABLE_BYTES = 2**29


def read_table(
    path: Path, options: JobOptions, max_rows: int, max_unpacked_bytes: int
) -> tuple[pa.Table, dict[str, pa.Array]]:
    """Return a file's first `max_rows` rows in typed columns, or fewer if they are large.

    Also return the columns that came as text, as the file spells them.
    """
    given = Reading(Signature(), options, Limits(), max_unpacked_bytes)
    with opened(path, given) as (kind, path, reading):
        spelled: dict[str, pa.Array] = {}
        if kind == "parquet":
            # As pandas reads it, and so as the model was trained.
            parts = ParquetTable(path, reading, int96_unit="ns")
            table = _first(parts.batches(parts.schema.names), parts.schema, max_rows)
        elif kind == "jsonl":
            table, spelled = _json_lines(path, reading, max_rows)
        elif kind in ("csv", "excel"):
            path = workbooks.as_csv(path, reading)[0] if kind == "excel" else path
            table, spelled = _delimited(path, options, kind == "excel", max_rows)
        else:
            raise BadRequest("expected a table: CSV, Excel, Parquet or JSON Lines")
    if not len(table):
        raise BadRequest("the file has no rows")
    return table, spelled


def _first(batches: Iterable[list[pa.Array]], schema: pa.Schema, max_rows: int) -> pa.Table:
    read, count, size = [], 0, 0
    for columns in batches:
        read.append(pa.record_batch(columns, schema=schema))
        count, size = count + len(read[-1]), size + read[-1].nbytes
        if count >= max_rows or size >= _MAX_TABLE_BYTES:
            break
    return pa.Table.from_batches(read, schema).slice(0, max_rows)


def _json_lines(
    path: Path, reading: Reading, max_rows: int
) -> tuple[pa.Table, dict[str, pa.Array]]:
    rows: list[dict[str, object]] = []
    size = 0
    for index, text in islice(jsonl.numbered_lines(path, reading), max_rows):
        # As Python's objects, a line takes several times its length.
        if (size := size + 4 * len(text)) >= _MAX_TABLE_BYTES and rows:
            break
        try:
            row = msgspec.json.decode(jsonl.without_nan(text), type=dict)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise BadRequest(
                f"line {index + 1}: expected a JSON object in UTF-8 ({error})"
            ) from None
        rows.append(row["inputs"] if isinstance(row.get("inputs"), dict) else row)
    columns = {}
    for name in dict.fromkeys(key for row in rows for key in row):
        try:
            columns[name] = pa.array([row.get(name) for row in rows])
        except (pa.ArrowException, OverflowError):
            raise BadRequest("its values are not all of one type", name[:256]) from None
    spelled = {name: cells for name, cells in columns.items() if cells.type == pa.string()}
    dated = {n: _times(cells, cells) for n, cells in spelled.items() if dates.all_are_dates(cells)}
    return pa.table(columns | dated), spelled


def _delimited(
    path: Path, options: JobOptions, is_sheet: bool, max_rows: int
) -> tuple[pa.Table, dict[str, pa.Array]]:
    header = find_header(path, Signature(), is_sheet)
    wanted = list(range(header.dialect.named))
    names = list(distinct_names(header.names, wanted).values())
    indexes: list[int] = []

    def batches() -> Iterable[list[pa.Array]]:
        for block in delimited.blocks(path, header, wanted, takes_text=True):
            for at, error in block.ragged.items():
                raise BadRequest(f"row {block.indexes[at] + 1}: {error}")
            indexes.extend(block.indexes.tolist())
            yield [block.columns[at] for at in wanted]

    table = _first(batches(), pa.schema(dict.fromkeys(names, pa.large_string())), max_rows)
    # A delimiter at the end of each line makes a column with no name and no cell.
    names = [
        name
        for name, given in zip(names, header.names, strict=False)
        if given or pc.any(pc.not_equal(table[name], "")).as_py()
    ]
    spelled = {name: table[name].combine_chunks() for name in names}
    gaps, rows = pa.array(NA_VALUES, pa.large_string()), np.array(indexes[: len(table)])
    texts = {
        name: pc.if_else(pc.is_in(cells, gaps), None, cells) for name, cells in spelled.items()
    }
    numeric = [name for name in names if _is_numeric(texts[name])]
    finder = numbers.NotationFinder(options.decimal, header.dialect.delimiter, is_sheet)
    finder.observe(((name, spelled[name]) for name in numeric), rows)
    notation = finder.decide()

    def typed(name: str) -> pa.Array:
        cells = texts[name]
        kinds: list[Datatype] = ["INT64", "FP64"] if name in numeric else ["BOOL"]
        # pandas, too, takes 3.0 for a float, and yes for text.
        if name in numeric and pc.any(pc.match_substring(cells, notation.mark)).as_py():
            kinds = ["FP64"]
        elif pc.any(pc.is_in(pc.utf8_lower(cells), pa.array(["yes", "no"]))).as_py():
            kinds = []
        for datatype in kinds:
            with suppress(Misfit):
                return _numbers(cells, TensorSpec(name[:256], datatype, ()), notation)
        return _dates(name, cells, rows, options)

    return pa.table({name: typed(name) for name in names}), spelled


def _is_numeric(cells: pa.Array) -> bool:
    """Return whether all cells look like numbers. Codes such as 007, and dates, are not."""
    distinct = pc.unique(cells.drop_null())
    if numbers.numeric_share(distinct.to_pylist()) < 1 or dates.all_are_dates(distinct):
        return False
    # An address such as 10.0.0.1 is made of digits and marks, and must not decide the file's mark.
    return not pc.any(pc.match_substring_regex(distinct, r"\.[0-9]{1,2}\.|,[0-9],")).as_py()


def _numbers(cells: pa.Array, spec: TensorSpec, notation: numbers.Notation) -> pa.Array:
    values, unread = numbers.read_column(cells.fill_null(""), spec, notation)
    values, gaps = values.copy(), cells.is_null().to_numpy(zero_copy_only=False)
    for at in np.flatnonzero(unread & ~gaps).tolist():
        value = numbers.read_cell(cells[at].as_py(), spec, notation)
        if value is None or (
            spec.datatype == "INT64" and not (-(2**63) < value < 2**63 and value % 1 == 0)
        ):
            raise Misfit("not of this type")
        values[at] = value
    return pa.array(values, mask=gaps)


def _dates(name: str, cells: pa.Array, rows: np.ndarray, options: JobOptions) -> pa.Array:
    """Return a column as dates or times, if all its cells are. Other text stays as it is."""
    if not dates.all_are_dates(cells):
        return cells
    finder = dates.DateOrderFinder(options.date_order)
    finder.observe(0, cells, rows)
    return _times(dates.as_iso(cells, finder.decide({0: name}).get(0))[0], cells)


def _times(iso: pa.Array, cells: pa.Array) -> pa.Array:
    """Return ISO 8601 as dates, or as times that are in UTC if they have offsets; or `cells`."""
    try:
        checked = datetimes.check(iso.fill_null(datetimes.NAT).to_numpy(zero_copy_only=False))
    except ValueError:
        return cells
    iso = pc.if_else(cells.is_null(), None, pa.array(checked))
    for kind in (pa.date32(), *(pa.timestamp(u, z) for z in (None, "UTC") for u in ("us", "ns"))):
        with suppress(pa.ArrowInvalid):
            return iso.cast(kind)
    return cells
