"""Checks items against a signature. An item that does not fit fails alone."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchline.core.data.datetimes import NAT
from batchline.core.data.items import Block, Items, alike_rows, join_alike, single
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, FLOATS, Array, Misfit, Tensors
from batchline.core.errors import BadRequest, InvalidInput, ItemError

# Larger items gain nothing from being joined, and their defaults would be copied for each.
_JOIN_BYTES = 2**24
_SLICE_ROWS = 32
_NO_PARAMETERS: Parameters = {}


def check_columns(
    signature: Signature, columns: Tensors, count: int, parameters: Parameters | None = None
) -> Items:
    """Check `count` items that are given as arrays, with one item in each row.

    One vectorised pass is enough when all fit. Otherwise they are checked one by one, to find those
    that do not. In an array of objects, None is null. Items with the same gaps share a block.
    """
    for name, column in columns.items():
        if column.shape[:1] != (count,):
            shape = list(column.shape)
            raise BadRequest(f"expected a first axis of {count}, a row an item, got {shape}", name)
    try:
        tensors, absent = _fit_columns(signature.inputs, columns, count)
        block = Block(list(range(count)), tensors, check_parameters(signature, parameters or {}))
    except (Misfit, InvalidInput):
        if (spelled := signature.respell(columns)).keys() != columns.keys():
            return check_columns(signature, dict(spelled), count, parameters)
        if count > _SLICE_ROWS and all(column.ndim == 1 for column in columns.values()):
            return _check_slices(signature, columns, count, parameters)
        rows = [{name: column[i, ...] for name, column in columns.items()} for i in range(count)]
        return check_rows(signature, rows, [parameters or {}] * count)
    return Items(count, _split_by_absence(block, absent) if absent else [block])


def _check_slices(
    signature: Signature, columns: Tensors, count: int, parameters: Parameters | None
) -> Items:
    """Check a table in slices, so that only the neighbours of a bad row are checked one by one."""
    items, size = Items(count), max(count // 8, _SLICE_ROWS)
    for start in range(0, count, size):
        cells = {name: column[start : start + size] for name, column in columns.items()}
        part = check_columns(signature, cells, min(size, count - start), parameters)
        items.errors |= {start + index: error for index, error in part.errors.items()}
        for block in part.blocks:
            indexes = [start + index for index in block.indexes]
            items.blocks.append(Block(indexes, block.tensors, block.parameters))
    items.blocks = join_alike(items.blocks)
    return items


def check_rows(
    signature: Signature,
    rows: Sequence[Mapping[str, object] | ItemError],
    parameters: Sequence[Parameters] | None = None,
) -> Items:
    """Check items given one by one, as arrays or nested values. A row may already be an error."""
    items = Items(len(rows))
    # Items that share one dict of parameters share its check.
    sharing: dict[int, tuple[Parameters, list[Block]]] = {}
    size = 0
    for index, row in enumerate(rows):
        if isinstance(row, ItemError):
            items.errors[index] = row
            continue
        given = parameters[index] if parameters else _NO_PARAMETERS
        try:
            tensors = fit_row(signature.inputs, signature.respell(row), InvalidInput)
            if id(given) not in sharing:
                sharing[id(given)] = check_parameters(signature, given), []
        except InvalidInput as error:
            items.errors[index] = error.bare()
        else:
            sharing[id(given)][1].append(single(index, tensors))
            size += sum([array.nbytes for array in tensors.values()])
    for checked, blocks in sharing.values():
        for block in join_alike(blocks) if size <= _JOIN_BYTES else blocks:
            items.blocks.append(Block(block.indexes, block.tensors, checked))
    return items


def fit_row(
    specs: Sequence[TensorSpec], row: Mapping[str, object], failure: type[ItemError]
) -> Tensors:
    """Convert and check one item's tensors, and return them in the order of `specs`.

    Null counts as a tensor that was left out. Raise `failure`, with the tensor's name, if one does
    not fit.
    """
    known = {spec.name: spec for spec in specs}
    for name in row:
        if name not in known:
            raise failure(f"unknown name; expected {listed(known)}", str(name)[:256])
    tensors = {}
    for spec in specs:
        if spec.ignored:
            continue
        value = row.get(spec.name)
        if isinstance(value, np.ndarray) and not value.ndim and value[()] is None:
            value = None
        try:
            if value is not None and not (spec.nullable and _is_nan(spec, value)):
                tensors[spec.name] = spec.fit(value)
            elif spec.default is not None:
                tensors[spec.name] = spec.default_array
            elif spec.nullable and spec.name in row:
                # Only floats and datetimes can hold a missing value. Any other tensor is left out.
                if _holds_nan(spec):
                    tensors[spec.name] = np.full(spec.shape, _nan(spec), DTYPES[spec.datatype])
            elif not spec.optional:
                raise Misfit(f"expected {spec}, got {'null' if spec.name in row else 'nothing'}")
        except Misfit as error:
            raise failure(str(error), spec.name) from None
    return tensors


def with_nulls(signature: Signature, block: Block) -> Block:
    """Put back the nulls that a block's check left out, so that it can be checked again."""
    gaps = [s for s in signature.inputs if s.nullable and not (s.optional or _holds_nan(s))]
    nulls = {spec.name: np.full(len(block), None) for spec in gaps}
    return Block(block.indexes, nulls | block.tensors, block.parameters)


def check_parameters(signature: Signature, given: Parameters) -> Parameters:
    """Return the checked parameters, with defaults filled in. Raise InvalidInput for a bad one."""
    if not given and not signature.parameters:
        return given
    specs = {spec.name: spec for spec in signature.parameters}
    checked = {name: spec.default for name, spec in specs.items() if spec.default is not None}
    for name, value in given.items():
        try:
            if name in specs:
                if value is not None:
                    checked[name] = specs[name].check(value)
            elif signature.any_parameters:
                checked[name] = value
            else:
                raise Misfit(f"unknown parameter; this version takes {listed(specs)}")
        except Misfit as error:
            raise InvalidInput(str(error), f"parameters.{name[:256]}") from None
    return checked


def check_output_names(signature: Signature, names: Sequence[str]) -> tuple[str, ...]:
    """Return the outputs that a request asks for, each once. Raise BadRequest if unknown."""
    known = [spec.name for spec in signature.all_outputs]
    for name in names:
        if name not in known:
            raise BadRequest(f"unknown output {name[:256]!r}; expected {listed(known)}", "outputs")
    return tuple(dict.fromkeys(names))


def _fit_columns(
    specs: Sequence[TensorSpec], columns: Tensors, count: int
) -> tuple[Tensors, Tensors]:
    """Return the checked columns, and a mask for each that some items lack."""
    tensors, absent = {}, {}
    given = 0
    for spec in specs:
        if spec.ignored:
            given += spec.name in columns
        elif spec.name in columns:
            given += 1
            column = columns[spec.name]
            if (gaps := _gaps(spec, column)) is None:
                tensors[spec.name] = spec.fit_column(column)
                continue
            filled = tensors[spec.name] = np.zeros(count, DTYPES[spec.datatype])
            filled[~gaps] = spec.fit_column(column[~gaps])
            if spec.default is not None:
                filled[gaps] = spec.default_array
            elif spec.nullable and _holds_nan(spec):
                filled[gaps] = _nan(spec)
            else:
                absent[spec.name] = gaps
        elif spec.default is not None:
            default = spec.default_array
            tensors[spec.name] = np.broadcast_to(default, (count, *default.shape))
        elif not spec.optional:
            raise Misfit("an input is missing")
    if given != len(columns):
        raise Misfit("an input is unknown")
    return tensors, absent


def _gaps(spec: TensorSpec, column: Array) -> Array | None:
    """Return which cells of a column of scalars are missing, or None if none is or may be."""
    if (spec.required and not spec.nullable) or spec.shape or column.ndim != 1:
        return None
    gaps = np.zeros(len(column), bool)
    if column.dtype.kind in "OUS":
        nulls = {None, *(spec.words_for_missing if spec.nullable else ())}
        try:
            gaps = np.fromiter(map(nulls.__contains__, column.tolist()), bool, len(column))
        except TypeError:
            raise Misfit("a cell is no scalar") from None
    if spec.nullable and spec.datatype not in FLOATS:
        gaps |= column != column
    return gaps if gaps.any() else None


def _split_by_absence(block: Block, absent: Tensors) -> list[Block]:
    """Return a block for each set of inputs that items lack, without those inputs."""
    blocks = []
    for rows in alike_rows(list(absent.values())):
        lacking = {name for name, gaps in absent.items() if gaps[rows[0]]}
        tensors = {name: a[rows] for name, a in block.tensors.items() if name not in lacking}
        blocks.append(Block(rows.tolist(), tensors, block.parameters))
    return blocks


def _is_nan(spec: TensorSpec, value: object) -> bool:
    """Return whether the value stands for null, as NaN does in an input that is not a float.

    That is how pandas writes a missing text.
    """
    if spec.shape:
        return False
    if isinstance(value, np.ndarray):
        value = None if value.ndim else value.item()
    return (spec.datatype not in FLOATS and value != value) or value in spec.words_for_missing


def _holds_nan(spec: TensorSpec) -> bool:
    return (spec.datatype in FLOATS or spec.datatype == "DATETIME") and -1 not in spec.shape


def _nan(spec: TensorSpec) -> object:
    return NAT if spec.datatype == "DATETIME" else np.nan


def listed(names: Iterable[object]) -> str:
    """Join the first twenty names, for a message."""
    known = list(map(str, names))
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return ", ".join(known[:20]) + more or "none"
