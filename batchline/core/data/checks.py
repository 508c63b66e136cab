"""Checks items against a signature. An item that does not fit fails alone."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from batchline.core.data.items import Block, Items, join_alike, single
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, FLOATS, Misfit, Tensors
from batchline.core.errors import BadRequest, InvalidInput, ItemError

# Larger items gain nothing from being joined, and their defaults would be copied for each.
_JOIN_BYTES = 2**24
_NO_PARAMETERS: Parameters = {}


def check_columns(
    signature: Signature, columns: Tensors, count: int, parameters: Parameters | None = None
) -> Items:
    """Check `count` items that are given as arrays, with one item in each row.

    One vectorised pass is enough when all fit. Otherwise they are checked one by one, to find those
    that do not. In an array of objects, None is null.
    """
    for name, column in columns.items():
        if column.shape[:1] != (count,):
            shape = list(column.shape)
            raise BadRequest(f"expected a first axis of {count}, a row an item, got {shape}", name)
    try:
        tensors = _fit_columns(signature.inputs, columns, count)
        block = Block(list(range(count)), tensors, check_parameters(signature, parameters or {}))
    except (Misfit, InvalidInput):
        if (spelled := signature.respell(columns)).keys() != columns.keys():
            return check_columns(signature, dict(spelled), count, parameters)
        rows = [{name: column[i, ...] for name, column in columns.items()} for i in range(count)]
        return check_rows(signature, rows, [parameters or {}] * count)
    return Items(count, [block])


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
        if isinstance(value, np.ndarray) and not value.ndim and value.item() is None:
            value = None
        try:
            if value is not None and not (spec.nullable and _is_nan(spec, value)):
                tensors[spec.name] = spec.fit(value)
            elif spec.default is not None:
                tensors[spec.name] = spec.default_array
            elif spec.nullable and spec.name in row:
                # Only a float can hold a missing value. Any other tensor is left out.
                if _holds_nan(spec):
                    tensors[spec.name] = np.full(spec.shape, np.nan, DTYPES[spec.datatype])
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
    known = [spec.name for spec in signature.outputs]
    for name in names:
        if name not in known:
            raise BadRequest(f"unknown output {name[:256]!r}; expected {listed(known)}", "outputs")
    return tuple(dict.fromkeys(names))


def _fit_columns(specs: Sequence[TensorSpec], columns: Tensors, count: int) -> Tensors:
    tensors = {}
    given = 0
    for spec in specs:
        if spec.ignored:
            given += spec.name in columns
        elif spec.name in columns:
            tensors[spec.name] = spec.fit_column(columns[spec.name])
            given += 1
            if spec.nullable and spec.datatype == "STRING" and "NaN" in tensors[spec.name]:
                raise Misfit("a text may be missing")
        elif spec.default is not None:
            default = spec.default_array
            tensors[spec.name] = np.broadcast_to(default, (count, *default.shape))
        elif not spec.optional:
            raise Misfit("an input is missing")
    if given != len(columns):
        raise Misfit("an input is unknown")
    return tensors


def _is_nan(spec: TensorSpec, value: object) -> bool:
    """Return whether the value is a NaN that stands for null, in an input that is not a float.

    That is how pandas writes a missing text.
    """
    if spec.shape or spec.datatype in FLOATS:
        return False
    if isinstance(value, np.ndarray):
        value = None if value.ndim else value.item()
    return value != value or (value in ("NaN", b"NaN") and "NaN" not in spec.not_missing)


def _holds_nan(spec: TensorSpec) -> bool:
    return spec.datatype in FLOATS and -1 not in spec.shape


def listed(names: Iterable[object]) -> str:
    """Join the first twenty names, for a message."""
    known = list(map(str, names))
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return ", ".join(known[:20]) + more or "none"
