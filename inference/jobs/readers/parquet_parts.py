"""Opens one Parquet file, or a folder of parts as Spark and pandas write it, as one table."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from batchline.core.data.columns import check_width
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from inference.jobs.readers.archives import BESIDE_DATA, ArchivedFile, files_in
from inference.jobs.readers.plain import starts_with, unzipped
from inference.jobs.readers.rows import Reading, rows_per_chunk
from inference.jobs.readers.tables import decoded

MAX_PARTS = 100_000
_SUFFIXES = (".parquet", ".pq", ".parq")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


class _ParquetPart(NamedTuple):
    # Its path in the folder, or "" for a lone file.
    name: str
    path: Path
    int96_unit: str

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that its folders give it, as `year=2024/` does."""
        pairs = [folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder]
        return {unquote(k): None if v == _NULL_PARTITION else unquote(v) for k, v in pairs}

    @contextmanager
    def open(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(
                self.path,
                buffer_size=2**16,
                pre_buffer=False,
                coerce_int96_timestamp_unit=self.int96_unit,
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            if not self.name:
                raise
            raise BadRequest(f"cannot read it as Parquet: {str(error)[:300]}", self.name) from None


class ParquetTable:
    """The rows of all parts, in the order of their paths, with the columns of all of them.

    `int96` names the columns in Spark's form of times. In nanoseconds, 9999-12-31 would overflow.
    """

    def __init__(self, path: Path, reading: Reading, int96_unit: str = "us") -> None:
        self.int96: set[str] = set()
        self.notes: list[str] = []
        self.count = 0
        self._parts: list[_ParquetPart] = []
        is_folder = reading.options.input_format == "folder" or starts_with(path, b"PK")
        found = self._unpack(path, reading) if is_folder else [("", path)]
        schemas: list[pa.Schema] = []
        for name, copy in found:
            part = _ParquetPart(name, copy if name else unzipped(copy, reading), int96_unit)
            with part.open() as file:
                check_width(file.metadata.num_columns)
                if file.metadata.num_rows:
                    self.count += file.metadata.num_rows
                    self._parts.append(part)
                    if file.schema_arrow not in schemas:
                        schemas.append(file.schema_arrow)
                        self.int96 |= {c.path for c in file.schema if c.physical_type == "INT96"}
        self.schema = _with_partitions(_unified(schemas), self._parts)

    def check_columns(self, names: Sequence[str]) -> None:
        """Raise BadRequest unless every part has these columns."""
        for part in self._parts if self._parts[1:] else ():
            with part.open() as file:
                present = {*file.schema_arrow.names, *part.partitions}
            if missing := [name for name in names if name not in present]:
                raise BadRequest(
                    f"missing column: {missing[0][:40]}, which other parts have", part.name
                )

    def batches(
        self, names: Sequence[str], row_bytes: float = 0, most: int | None = None
    ) -> Iterator[list[pa.Array]]:
        """Yield some columns a few rows at a time. `row_bytes` is a row's size, if known."""
        for part in self._parts:
            with part.open() as file:
                stored_names = set(file.schema_arrow.names)
                own = [name for name in names if name in stored_names]
                for number in range(file.num_row_groups):
                    group = file.metadata.row_group(number)
                    stored = group.total_byte_size / max(group.num_rows, 1)
                    rows = most or rows_per_chunk(max(row_bytes, stored))
                    for batch in file.iter_batches(rows, [number], own, use_threads=False):
                        columns = {name: batch.column(name) for name in own}
                        yield [self._column(name, columns, part, len(batch)) for name in names]

    def _column(
        self, name: str, columns: dict[str, pa.Array], part: _ParquetPart, rows: int
    ) -> pa.Array:
        kind = self.schema.field(name).type
        if name in columns:
            column = columns[name]
            return column if column.type == kind else decoded(column).cast(kind)
        value = part.partitions.get(name)
        return pa.nulls(rows, kind) if value is None else pa.repeat(value, rows).cast(kind)

    def _unpack(self, path: Path, reading: Reading) -> list[tuple[str, Path]]:
        parts: list[tuple[str, Path]] = []
        others = 0
        for file in files_in(path, reading.max_unpacked_bytes):
            if "_delta_log" in file.name.split("/") or file.name.endswith(".metadata.json"):
                raise BadRequest(
                    "the folder is a Delta or Iceberg table, whose parts may hold deleted rows; "
                    "export it as plain Parquet"
                )
            if _is_bookkeeping(file):
                continue
            if file.name.lower().endswith(BESIDE_DATA):
                others += 1
                continue
            if len(parts) == MAX_PARTS:
                raise TooLarge(f"the folder has more than {MAX_PARTS} parts")
            parts.append((file.name, target := reading.scratch_file(f"part-{len(parts)}")))
            try:
                with file.open() as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy, 2**20)
            except InvalidInput as error:
                raise BadRequest(error.message, file.name) from None
        self.notes.append(
            f"Parquet parts, which are read in the order of their paths: {len(parts)}"
        )
        self.notes += [f"files that are left out, since they are not Parquet: {others}"] * bool(
            others
        )
        return sorted(parts)


def holds_parts(path: Path, reading: Reading) -> bool:
    """Return whether an archive is mostly Parquet, and not images with a table beside them."""
    parts = others = 0
    for file in files_in(path, reading.max_unpacked_bytes):
        if not _is_bookkeeping(file) and not file.name.lower().endswith(BESIDE_DATA):
            parts, others = (parts + 1, others) if _is_part(file) else (parts, others + 1)
    return parts > others


def _is_part(file: ArchivedFile) -> bool:
    # Hive and Athena give their parts no suffix.
    if "." in (name := file.name.lower().rpartition("/")[2]):
        return name.removesuffix(".gzip").endswith(_SUFFIXES)
    with file.open() as content:
        return content.read(4) == b"PAR1"


def _is_bookkeeping(file: ArchivedFile) -> bool:
    """Return whether a writer put a file there for itself, as `_SUCCESS` and `_temporary/`."""
    own = (part.startswith("_") and "=" not in part for part in file.name.split("/"))
    # An empty file marks a folder in a bucket. An empty part is a write that failed.
    is_marker = not file.size and not file.name.lower().endswith(_SUFFIXES)
    return any(own) or is_marker or file.name.endswith(".crc")


def _unified(schemas: list[pa.Schema]) -> pa.Schema:
    if len(schemas) < 2:
        return schemas[0] if schemas else pa.schema([])
    plain = [
        pa.schema(
            [each.with_type(decoded(pa.nulls(0, each.type)).type) for each in schema],
            schema.metadata,
        )
        for schema in schemas
    ]
    try:
        return pa.unify_schemas(plain, promote_options="permissive")
    except pa.ArrowException as error:
        raise BadRequest(f"the parts do not make one table: {str(error)[:300]}") from None


def _with_partitions(schema: pa.Schema, parts: list[_ParquetPart]) -> pa.Schema:
    """Add the columns that only folders' names hold: as integers if all are, or else as text."""
    whole: dict[str, bool] = {}
    for part in parts:
        for name, value in part.partitions.items():
            whole[name] = whole.get(name, True) and (value is None or bool(_WHOLE.fullmatch(value)))
    for name in whole:
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.int64() if whole[name] else pa.large_string()))
    return schema
