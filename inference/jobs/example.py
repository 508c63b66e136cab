"""Runs the process that reads an example's file, and prints its training sample or an error.

`batchline.client.example.files` starts it. It needs no Django.
"""

import sys
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from batchline.client.example.columns import Column, make_column
from batchline.client.example.files import FileToSample
from batchline.client.example.items import MAX_CHECKED_ROWS, draw_rows
from batchline.client.example.reading import ExampleColumns
from batchline.client.example.sampling import (
    MAX_ROWS_READ,
    make_sample,
    rows_to_read,
    sample_example,
)
from batchline.client.example.tables import as_rows, count_rows
from batchline.codecs.files.unpacking import UNPACKING_ERRORS
from batchline.core.data import datetimes
from batchline.core.data.columns import is_index
from batchline.core.data.tensors import NUMERIC_DATATYPES
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.samples.sample import TrainingSample
from inference.jobs.options import format_of, read_options
from inference.jobs.readers.tables import decoded
from inference.jobs.readers.untyped import read_table

_MAX_ROWS = 1_000_000
_MAX_NPZ_BYTES = 2**30


def main() -> None:
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=FileToSample)
    reply: TrainingSample | str
    try:
        if _has_arrays(asked):
            reply = sample_example(_arrays(asked), None, asked.keep_rows)
        else:
            reply = make_sample(*_columns(asked, MAX_ROWS_READ), asked.keep_rows)
    except BatchlineError as error:
        reply = error.message if error.path == "example" else str(error).removeprefix("example, ")
    sys.stdout.buffer.write(msgspec.json.encode(reply))


def columns_of_file(asked: FileToSample) -> tuple[ExampleColumns, Sequence[int], int]:
    """Return the columns of rows drawn from a file, those rows' positions, and how many it has."""
    if _has_arrays(asked):
        arrays = as_rows(_arrays(asked))
        return *draw_rows(arrays), count_rows(arrays)
    return _columns(asked, MAX_CHECKED_ROWS)


def _has_arrays(asked: FileToSample) -> bool:
    return asked.name.lower().endswith((".npy", ".npz"))


def _arrays(asked: FileToSample) -> Any:
    try:
        loaded = np.load(asked.path, mmap_mode="r")
        if not isinstance(loaded, np.ndarray):
            with zipfile.ZipFile(asked.path) as archive:
                limit = min(_MAX_NPZ_BYTES, asked.max_unpacked_bytes)
                if sum(entry.file_size for entry in archive.infolist()) > limit:
                    raise BadRequest(f"its arrays are over {limit} bytes; give a part of them")
            loaded = loaded["arr_0"] if list(loaded) == ["arr_0"] else dict(loaded)
    except UNPACKING_ERRORS:
        problem = "expected what numpy.save or numpy.savez writes, with no arrays of objects"
        raise BadRequest(problem) from None
    return loaded


def _columns(asked: FileToSample, most: int) -> tuple[ExampleColumns, Sequence[int], int]:
    kind = format_of(asked.name, "example")
    options = read_options(asked.options | {"input_format": kind})
    table, spelled = read_table(Path(asked.path), options, _MAX_ROWS, asked.max_unpacked_bytes)
    positions = rows_to_read(len(table), table.num_columns, most)
    taken = np.asarray(positions)
    typed = kind in ("parquet", "folder")
    saved = table.schema.pandas_metadata or {}
    in_pandas = {column["field_name"]: column for column in saved.get("columns", ())}
    columns = []
    for name, chunks in zip(table.column_names, table.unify_dictionaries().columns, strict=True):
        if not (is_index(name) or name in saved.get("index_columns", ())):
            cells = chunks.take(taken).combine_chunks()
            if typed:
                columns.append(_typed(name, cells, in_pandas.get(name, {})))
            else:
                texts = spelled[name].take(taken).to_pylist() if name in spelled else []
                columns.append(_guessed(name, cells, texts))
    if not columns or len({column.spec.name for column in columns}) < len(columns):
        raise BadRequest("each column needs a name of its own")
    return ExampleColumns(columns, guessed=not typed), positions, len(table)


def _guessed(name: str, column: pa.Array, texts: list[str | None]) -> Column:
    """Describe a column whose type was guessed from its cells, and so has no trained dtype."""
    cells = _cells(column)
    known: dict[str, Any] = {"dtype": None}
    if types.is_temporal(column.type):
        known["datatype"] = "DATETIME"
    if texts and getattr(column.type, "tz", None):
        # Arrow has moved each time to UTC, and the model may want the hour on the clock.
        with suppress(ValueError):
            own = [datetimes.NAT if cell is None else texts[at] for at, cell in enumerate(cells)]
            cells = [
                None if t == datetimes.NAT else t for t in datetimes.check(np.array(own, object))
            ]
    made = make_column(name, cells, **known)
    return made if made.spec.datatype == "STRING" else replace(made, spelled=texts)


def _typed(name: str, column: pa.Array, in_pandas: Mapping[str, Any]) -> Column:
    """Describe a column of Parquet, with the dtype that pandas would read it as."""
    kind, dtype = column.type, in_pandas.get("numpy_type")
    known: dict[str, Any] = {"dtype": dtype}
    if in_pandas.get("pandas_type") == "categorical":
        # Parquet keeps the categories only if they are text.
        known = {"dtype": "category"}
    if types.is_dictionary(kind):
        categories = make_column(name, _cells(column.dictionary))
        known = {
            "datatype": categories.spec.datatype,
            "dtype": "category",
            "categories": tuple(categories.values.tolist()),
            "ordered": kind.ordered,
        }
    elif types.is_timestamp(kind):
        known |= {"datatype": "DATETIME", "dtype": f"datetime64[{kind.unit}]", "zone": kind.tz}
    elif types.is_date(kind):
        known |= {"datatype": "DATETIME", "dtype": "date"}
    elif types.is_duration(kind):
        known |= {"datatype": "STRING", "dtype": f"timedelta64[{kind.unit}]"}
    elif types.is_integer(kind) or types.is_floating(kind):
        own = np.dtype(kind.to_pandas_dtype())
        known |= {"datatype": NUMERIC_DATATYPES[own], "dtype": known["dtype"] or own.name}
    elif types.is_time(kind):
        known["dtype"] = "time"
    return make_column(name, _cells(decoded(column)), **known)


def _cells(column: pa.Array) -> Any:
    kind = column.type
    if types.is_timestamp(kind):
        clock = pc.local_timestamp(column) if kind.tz else column
        utc = column.to_numpy(zero_copy_only=False) if kind.tz else None
        texts = datetimes.write(clock.to_numpy(zero_copy_only=False), utc).tolist()
        return [None if text == datetimes.NAT else text for text in texts]
    if types.is_floating(kind) or (types.is_integer(kind) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    return column.to_pylist()


if __name__ == "__main__":
    main()
