"""Defines the columns of the log's files, and turns finished requests into a table of them."""

import secrets
import zlib
from collections.abc import Sequence
from itertools import chain, repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data.generation import STREAM_PARAMETER
from batchline.core.data.items import Block, join_alike
from batchline.core.data.parameters import parameters_key
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, Array
from batchline.core.errors import encodable
from inference.jobs.results import nested
from inference.quality.log.entry import LONGEST_ID, LogEntry, is_sampled
from registry.models import ModelVersion

INPUT, OUTPUT = "input.", "output."
OWN_COLUMNS = pa.schema(
    {
        "request_id": pa.string(),
        "id": pa.string(),
        "index": pa.int32(),
        "client_id": pa.string(),
        "time": pa.timestamp("us", "UTC"),
        "source": pa.string(),
        "pipeline": pa.string(),
        "step": pa.string(),
        "key": pa.string(),
        # `ok` or `error`.
        "status": pa.string(),
        "error_code": pa.string(),
        "error": pa.string(),
        # As JSON; null if there are none.
        "parameters": pa.string(),
        # Hashes of `request_id`, and of `client_id` or else `id`. A search reads only these.
        "request_hash": pa.uint32(),
        "own_hash": pa.uint32(),
        # The same random number for rows that were written together. It outlasts merges.
        "part": pa.int64(),
    }
)


def schema_of(signature: Signature) -> pa.Schema:
    """Return the columns of a version's log: its own, `input.NAME` and `output.NAME`.

    A tensor is a value, or nested lists. It is null where an item lacks it.
    """
    fields = [pa.field(name, _empty(spec).type) for name, spec in tensor_columns(signature).items()]
    return pa.schema([*OWN_COLUMNS, *fields])


def tensor_columns(signature: Signature) -> dict[str, TensorSpec]:
    """Return the inputs and outputs by the names of their columns."""
    inputs = {INPUT + spec.name: spec for spec in signature.inputs if not spec.ignored}
    return inputs | {OUTPUT + spec.name: spec for spec in signature.all_outputs}


def shown_tensors(version: ModelVersion) -> dict[str, TensorSpec]:
    """Return `tensor_columns` without the inputs that are left out now. Old rows may have them."""
    log = version.config.log
    excluded = {INPUT + name for name in (log.exclude if log else ())}
    columns = tensor_columns(version.inspection.caller_signature)
    return {name: spec for name, spec in columns.items() if name not in excluded}


def without_quotes(version: ModelVersion, table: pa.Table) -> pa.Table:
    """Return rows without their errors' messages, if those may quote an input that is left out."""
    if not (version.config.log and version.config.log.exclude):
        return table
    at = table.schema.get_field_index("error")
    return table.set_column(at, "error", pa.nulls(len(table), pa.string()))


def own_ids(table: pa.Table) -> pa.ChunkedArray:
    """Return the id that each row's caller chose: its request's on /v2, and otherwise its own."""
    return pc.coalesce(table["client_id"], table["id"])


def with_short_floats(table: pa.Table) -> pa.Table:
    """Widen each FP32 by its shortest digits, so that JSON shows 6.2 and not 6.199999809265137."""
    columns = [
        column.cast(_with_leaf(column.type, pa.string())).cast(
            _with_leaf(column.type, pa.float64())
        )
        if column.type == _with_leaf(column.type, pa.float32())
        else column
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)


def _with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return pa.list_(_with_leaf(kind.value_type, leaf)) if pa.types.is_list(kind) else leaf


def to_table(signature: Signature, entries: Sequence[LogEntry]) -> pa.Table:
    """Return a row for each item that has a result, if its request is sampled."""
    # All the entries' items are numbered together, so that each column is built in one go.
    inputs, outputs, codes, messages, start = [], [], {}, {}, 0
    for entry in entries:
        inputs += [_moved(block, start, entry.excluded) for block in entry.inputs]
        outputs += [_moved(block, start, ()) for block in entry.results.blocks]
        for index, error in entry.results.errors.items():
            codes[start + index] = error.code
            messages[start + index] = None if entry.excluded else encodable(str(error))
        start += entry.count
    inputs, outputs = join_alike(inputs), join_alike(outputs)

    requests = [(at, id) for at, entry in enumerate(entries) for id in entry.request_ids]
    sizes = [entries[at].count // len(entries[at].request_ids) for at, _ in requests]
    request_of = np.repeat(np.arange(len(requests)), sizes)
    rows = np.unique(np.array([*chain(codes, *(block.indexes for block in outputs))], np.int64))
    if any(entry.percent < 100 for entry in entries):
        sampled = np.array([is_sampled(id, entries[at].percent) for at, id in requests])
        rows = rows[sampled[request_of[rows]]]
    request_of = request_of[rows]
    entry_of = np.array([at for at, _ in requests])[request_of]

    def by_entry(name: str) -> pa.Array:
        return pa.array([getattr(entry, name) for entry in entries], pa.string()).take(entry_of)

    def by_item(indexes: Sequence[int] | Array, values: pa.Array) -> pa.Array:
        if np.array_equal(indexes, rows):
            return values
        return values.take(pc.index_in(rows, pa.array(indexes, pa.int64())))

    indexes = pa.array(rows - (np.cumsum(sizes) - sizes)[request_of], pa.int32())
    given = [*chain.from_iterable(e.item_ids or repeat(None, e.count) for e in entries)]
    clients = [*chain.from_iterable(e.client_ids or [None] * len(e.request_ids) for e in entries)]
    request_ids = pa.array([id for _, id in requests], pa.string())
    code_column = by_item([*codes], pa.array(codes.values(), pa.string()))
    columns = {
        "request_id": request_ids.take(request_of),
        "id": pc.coalesce(pa.array(given, pa.string()).take(rows), indexes.cast(pa.string())),
        "index": indexes,
        "client_id": _shortened(pa.array(clients, pa.string())).take(request_of),
        "time": np.array([round(entry.time * 1e6) for entry in entries])[entry_of],
        **{name: by_entry(name) for name in ("source", "pipeline", "step", "key")},
        "status": pc.if_else(code_column.is_null(), "ok", "error"),
        "error_code": code_column,
        "error": by_item([*messages], pa.array(messages.values(), pa.string())),
        "parameters": by_item(*_parameters(inputs)),
        "request_hash": _hashes(request_ids).take(request_of),
        "part": np.full(len(rows), secrets.randbits(63)),
    }
    columns["own_hash"] = _hashes(own_ids(columns))
    for name, spec in tensor_columns(signature).items():
        blocks = inputs if name.startswith(INPUT) else outputs
        columns[name] = by_item(*_stacked(spec, blocks))
    return pa.table(columns, schema_of(signature))


def _moved(block: Block, start: int, excluded: Sequence[str]) -> Block:
    tensors, parameters = block.tensors, block.parameters
    if excluded:
        tensors = {name: array for name, array in tensors.items() if name not in excluded}
    if STREAM_PARAMETER in parameters:
        parameters = {name: value for name, value in parameters.items() if name != STREAM_PARAMETER}
    return Block([start + index for index in block.indexes], tensors, parameters)


def _stacked(spec: TensorSpec, blocks: Sequence[Block]) -> tuple[Array, pa.Array]:
    """Return the indexes of the items that have a tensor, and a column of it."""
    blocks = [block for block in blocks if spec.name in block.tensors]
    parts = [nested(block.tensors[spec.name], spec.datatype) for block in blocks] or [_empty(spec)]
    return _indexes(blocks), parts[0] if len(parts) == 1 else pa.concat_arrays(parts)


def _parameters(blocks: Sequence[Block]) -> tuple[Array, pa.Array]:
    blocks = [block for block in blocks if block.parameters]
    texts = pa.array([parameters_key(block.parameters) for block in blocks], pa.string())
    owners = np.repeat(np.arange(len(blocks)), np.array([*map(len, blocks)], np.int64))
    return _indexes(blocks), texts.take(owners)


def _indexes(blocks: Sequence[Block]) -> Array:
    return np.fromiter(chain.from_iterable(block.indexes for block in blocks), np.int64)


def _empty(spec: TensorSpec) -> pa.Array:
    return nested(np.empty((0, *map(abs, spec.shape)), DTYPES[spec.datatype]), spec.datatype)


def _shortened(ids: pa.Array) -> pa.Array:
    return pc.utf8_slice_codeunits(ids, 0, LONGEST_ID)


def _hashes(ids: pa.Array) -> pa.Array:
    encoded = ids.cast(pa.binary()).to_numpy(zero_copy_only=False)
    return pa.array(np.fromiter(map(zlib.crc32, encoded), np.uint32, len(ids)))
