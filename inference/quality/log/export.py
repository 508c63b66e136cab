"""Writes a period of a model's log as one table, which is fit to train on and to run as a job."""

import io
import math
from collections.abc import Generator, Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from django.db import connection
from django.http import HttpRequest, StreamingHttpResponse

from batchline.core.data.columns import folded
from batchline.core.data.datetimes import NAT
from batchline.core.data.signature import TensorSpec
from batchline.core.errors import BadRequest, NotFound
from inference.jobs import results
from inference.jobs.downloads import MEDIA_TYPES
from inference.jobs.options import OutputFormat
from inference.quality.log import reader
from inference.quality.log.entry import Source
from inference.quality.log.schema import (
    INPUT,
    OWN_COLUMNS,
    schema_of,
    shown_tensors,
    with_short_floats,
    without_quotes,
)
from registry.artifacts.downloads import attachment
from registry.models import ModelVersion, RegisteredModel

_FIRST = ("request_id", "id", "time", results.VERSION)
_LAST = (
    "status", "error_code", "error", "parameters", "key", "client_id", "source", "pipeline", "step",
)  # fmt: skip
# Rows become text this many at a time, so that no step holds the GIL for long.
_TEXT_BYTES = 2**18
_GROUP_BYTES = 16 * 2**20


class Selection(msgspec.Struct, frozen=True):
    """Says which rows of a model's log to export."""

    version: int | None = None
    since: datetime | None = None
    until: datetime | None = None
    # By default all but a shadow's copies.
    source: Source | None = None
    status: Literal["ok", "error"] | None = None


class _Column(NamedTuple):
    """A column of the export: a column of the log or, with a `position`, one of its elements."""

    stored: str
    type: pa.DataType
    position: int | None = None
    is_time: bool = False


def export(
    model: RegisteredModel, form: OutputFormat, selection: Selection
) -> Generator[bytes, None, None]:
    """Return the table as a file's bytes, in blocks. Memory does not grow with the log.

    What makes it impossible is raised at once, before any block is read.
    """
    versions = _versions(model, selection)
    layouts = _layouts(versions, form)
    fields = [pa.schema({name: c.type for name, c in layout.items()}) for layout in layouts]
    try:
        tensors = pa.unify_schemas(fields, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise BadRequest(
            f"export one version at a time, as their columns differ: {error}"
        ) from None
    # An input keeps its name, so that a job finds it.
    taken = set(map(folded, tensors.names))
    own = {name: f"log.{name}" if name in taken else name for name in (*_FIRST, *_LAST)}
    kinds = OWN_COLUMNS.append(pa.field(results.VERSION, pa.string()))
    first, last = ([kinds.field(n).with_name(own[n]) for n in names] for names in (_FIRST, _LAST))
    schema = pa.schema([*first, *tensors, *last])

    def tables() -> Iterator[pa.Table]:
        for version, layout in zip(versions, layouts, strict=True):
            for table in _rows(version, selection):
                table = table.append_column(results.VERSION, pa.repeat(str(version), len(table)))
                columns = {shown: table[name] for name, shown in own.items()}
                columns |= {name: _values(table, column) for name, column in layout.items()}
                yield reader.conformed(pa.table(columns), schema)

    if form == "jsonl":
        return _json_lines(tables(), own["parameters"])
    return (_csv if form == "csv" else _parquet)(tables(), schema)


def download(
    request: HttpRequest, model: RegisteredModel, form: OutputFormat, selection: Selection
) -> StreamingHttpResponse:
    """Reply with an export, as a file to be saved."""

    def blocks(exported: Iterator[bytes]) -> Iterator[bytes]:
        for block in filter(None, exported):
            # Each block is made in another thread, whose connection nothing else would close.
            if not connection.in_atomic_block:
                connection.close()
            yield block

    content = blocks(export(model, form, selection))
    response = attachment(request, content, None, f"{model.name}-log.{form}", MEDIA_TYPES[form])
    response["Cache-Control"] = "no-store"
    return response


def _versions(model: RegisteredModel, selection: Selection) -> list[ModelVersion]:
    """Return the versions with rows in the period or, for a table with none, the last that logs."""
    ready = model.versions.filter(status=ModelVersion.Status.READY).order_by("number")
    if selection.version is not None:
        ready = ready.filter(number=selection.version)
    logging = [v for v in ready if v.config.log or v.log_files.exists()]
    if not logging:
        name = model.name if selection.version is None else f"{model.name}@{selection.version}"
        raise NotFound(
            f"{name} has no prediction log; `log: {{}}` in a version's config starts one"
        )
    period = selection.since, selection.until
    return [v for v in logging if reader.files_between(v, *period).exists()] or logging[-1:]


def _layouts(versions: Sequence[ModelVersion], form: OutputFormat) -> list[dict[str, _Column]]:
    """Name each version's inputs and outputs as columns.

    An output gets the prefix `output.` if a job would take it for an input or a parameter.
    """
    taken = {*_FIRST, *_LAST}
    for version in versions:
        signature = version.inspection.caller_signature
        taken.update(folded(spec.name) for spec in signature.parameters)
        for spec in signature.inputs:
            taken.update(map(folded, (spec.name, *_element_names(spec, spec.name, form, True))))
    layouts = []
    for version in versions:
        layout: dict[str, _Column] = {}
        schema = schema_of(version.inspection.caller_signature)
        on_request = version.inspection.caller_signature.on_request
        for stored, spec in shown_tensors(version).items():
            is_input, kind = stored.startswith(INPUT), schema.field(stored).type
            name = spec.name
            if not is_input and not taken.isdisjoint(
                map(folded, (name, *_element_names(spec, name, form, False)))
            ):
                name = stored
            elements = [] if spec in on_request else _element_names(spec, name, form, is_input)
            if len({*elements} - layout.keys()) < len(elements):
                elements = []
            for position, element in enumerate(elements):
                layout[element] = _Column(stored, kind.value_type, position)
            if not elements:
                layout[name] = _Column(stored, kind, is_time=spec.datatype == "DATETIME")
        layouts.append(layout)
    return layouts


def _element_names(spec: TensorSpec, name: str, form: OutputFormat, is_input: bool) -> list[str]:
    """Return a column's name for each element of a vector, or none if it stays in one column."""
    if is_input and spec.columns:
        return list(spec.columns)
    if form == "csv" and len(spec.shape) == 1 and 0 < spec.shape[0] <= results.MAX_SPREAD:
        return [f"{name}_{position}" for position in range(spec.shape[0])]
    return []


def _rows(version: ModelVersion, selection: Selection) -> Iterator[pa.Table]:
    sources = [selection.source] if selection.source else reader.SERVED
    for table in reader.read(
        version, since=selection.since, until=selection.until, sources=sources
    ):
        table = without_quotes(version, table)
        yield table.filter(pc.field("status") == selection.status) if selection.status else table


def _values(table: pa.Table, column: _Column) -> pa.ChunkedArray:
    values = table[column.stored]
    if column.position is not None:
        return pc.list_element(values, column.position)
    if column.is_time and not pa.types.is_nested(column.type):
        return pc.if_else(pc.equal(values, NAT), None, values)
    return values


def _parquet(tables: Iterator[pa.Table], schema: pa.Schema) -> Generator[bytes, None, None]:
    sink, waiting = io.BytesIO(), []
    with pq.ParquetWriter(sink, schema) as writer:
        for table in tables:
            waiting.append(table)
            if sum(each.nbytes for each in waiting) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting = []
                yield _drained(sink)
        if waiting:
            writer.write_table(pa.concat_tables(waiting))
    yield _drained(sink)


def _csv(tables: Iterator[pa.Table], schema: pa.Schema) -> Generator[bytes, None, None]:
    for at, piece in enumerate(chain([schema.empty_table()], _pieces(tables))):
        cells = [results.for_csv(column.combine_chunks()) for column in piece.columns]
        table, sink = results.escape_formulas(pa.table(cells, schema.names)), io.BytesIO()
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=not at))
        yield sink.getvalue()


def _json_lines(tables: Iterator[pa.Table], parameters: str) -> Generator[bytes, None, None]:
    for piece in _pieces(tables):
        rows: list[dict[str, Any]] = piece.to_pylist()
        for row in rows:
            row[parameters] = orjson.Fragment(row[parameters] or "{}")
        yield b"".join([results.as_json(row, orjson.OPT_APPEND_NEWLINE) for row in rows])


def _pieces(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for table in filter(len, tables):
        rows = math.ceil(len(table) * _TEXT_BYTES / table.nbytes)
        for start in range(0, len(table), rows):
            yield with_short_floats(table.slice(start, rows))


def _drained(sink: io.BytesIO) -> bytes:
    """Return what has been written, and forget it. Arrow counts the position for itself."""
    data = sink.getvalue()
    sink.seek(0)
    sink.truncate()
    return data
