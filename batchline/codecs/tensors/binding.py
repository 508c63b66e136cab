"""Splits whole tensors into items and joins results, for formats that have no list of items.

These formats have no place for one item's error either, so the first error fails the request.
"""

from collections.abc import Collection

import numpy as np

from batchline.codecs.tensors.elements import BadElement, TensorList, cannot_carry
from batchline.core.data.checks import check_columns
from batchline.core.data.items import Items, join
from batchline.core.data.limits import Limits
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BadRequest, BatchlineError, InvalidInput, error_from_code
from batchline.core.versions import Version


def bind_by_first_axis(
    version: Version, tensors: Tensors, limits: Limits, parameters: Parameters | None = None
) -> Items:
    """Return checked items from tensors whose first axis counts them.

    `[N, 1]` stands for N scalars. If the version takes whole tensors, they are one item.
    """
    if version.whole_tensors:
        return _one_item(version.signature, tensors, parameters)
    if not tensors:
        raise BadRequest("the request has no inputs")
    tensors = dict(version.signature.respell(tensors))
    for spec in version.signature.inputs:
        array = tensors.get(spec.name)
        if array is None or array.ndim == len(spec.shape) + 1:
            continue
        if spec.shape or array.shape[1:] != (1,):
            raise InvalidInput(
                f"expected shape {[-1, *spec.shape]}, whose first axis counts items, "
                f"got {list(array.shape)}",
                f"items[0].{spec.name}",
            )
        tensors = tensors | {spec.name: array[:, 0]}
    return _many_items(version, tensors, limits, parameters)


def bind_by_rank(
    version: Version, tensors: TensorList, limits: Limits, parameters: Parameters | None = None
) -> tuple[Items, bool]:
    """Return checked items, and whether a first axis counted them, which the reply must mirror.

    Tensors of the signature's rank are one item, and one more axis counts items. Unnamed tensors
    take, in order, the inputs that no name took.
    """
    signature = version.signature
    named = name_tensors(signature, tensors)
    ranks = [(named[s.name].ndim, len(s.shape)) for s in signature.inputs if s.name in named]
    if ranks and not version.whole_tensors and all(got == rank + 1 for got, rank in ranks):
        return _many_items(version, named, limits, parameters), True
    return _one_item(signature, named, parameters), False


def check_first_axis(version: Version, rows: int) -> None:
    """Refuse to split a first axis into items if it may belong to one item, as time steps do."""
    if rows > 1 and version.axis_in_doubt:
        raise BadRequest(
            f"the rows of {version} affect each other, so these {rows} rows have one answer as "
            "separate items and another as one tensor. Register it with `batchifier: none` if the "
            "first axis belongs to one item, or with `batchifier: stack` if its rows are items"
        )


def name_tensors(signature: Signature, tensors: TensorList) -> Tensors:
    """Return the tensors by name. Unnamed ones take the remaining inputs' names, in order."""
    named: Tensors = {}
    for name, array in tensors:
        if name in named:
            raise BadRequest("two tensors have this name", name[:256])
        if name is not None:
            named[name] = array
    named = dict(signature.respell(named))
    unnamed = [array for name, array in tensors if name is None]
    free = [spec.name for spec in signature.inputs if spec.name not in named]
    if len(unnamed) > len(free):
        names = ", ".join(spec.name for spec in signature.inputs[:20])
        raise BadRequest(
            f"expected at most {len(signature.inputs)} tensors ({names}), got {len(tensors)}"
        )
    return named | dict(zip(free, unnamed, strict=False))


def raise_first_error(items: Items) -> None:
    if items.errors:
        index = min(items.errors)
        raise at_item(index, items.errors[index])


def at_item(index: int, error: BatchlineError) -> BatchlineError:
    """Return the same error, with a path that names the item."""
    path = f"items[{index}].{error.path}" if error.path else f"items[{index}]"
    return error_from_code(error.code, error.message, path)


def at_row(version: Version, error: BadElement, by_rank: bool = False) -> BatchlineError:
    """Name the item that holds an element which a codec refused."""
    ranks = {spec.name: len(spec.shape) for spec in version.signature.inputs}
    alone = version.whole_tensors or (by_rank and ranks.get(error.path or "") == error.rank)
    return at_item(0 if alone else error.row, error)


def check_carried(
    form: str, uncarried: Collection[str], signature: Signature, outputs: Collection[str]
) -> None:
    """Refuse, before any work is done, a request whose reply the format could not hold."""
    for spec in signature.outputs:
        due = spec.name in outputs if outputs else not spec.optional
        if due and spec.datatype in uncarried:
            raise cannot_carry(form, spec.name, spec.datatype)


def gather(results: Items, stacked: bool) -> Tensors:
    """Return all items' outputs on a first axis or, unless `stacked`, the only item's without.

    Raises the first item's error, or BadRequest if the items' outputs differ in shape.
    """
    raise_first_error(results)
    blocks = results.blocks
    first = blocks[0]
    if not stacked:
        return first.row(0)
    if results.count == 1:
        return first.tensors
    shapes = {name: list(array.shape[1:]) for name, array in first.tensors.items()}
    for block in blocks[1:]:
        others = {name: list(array.shape[1:]) for name, array in block.tensors.items()}
        for name in shapes | others:
            if shapes.get(name) != others.get(name):
                raise BadRequest(
                    f"one tensor cannot hold this output: it is {shapes.get(name, 'absent')} for "
                    f"item {first.indexes[0]} and {others.get(name, 'absent')} for item "
                    f"{block.indexes[0]}. Send one item a request, or use the native API",
                    name,
                )
    whole = join(blocks)
    if whole.indexes == sorted(whole.indexes):
        return whole.tensors
    order = np.argsort(whole.indexes)
    return {name: array[order] for name, array in whole.tensors.items()}


def _one_item(signature: Signature, tensors: Tensors, parameters: Parameters | None) -> Items:
    columns = {name: array[np.newaxis] for name, array in tensors.items()}
    return check_columns(signature, columns, 1, parameters)


def _many_items(
    version: Version, columns: Tensors, limits: Limits, parameters: Parameters | None
) -> Items:
    signature = version.signature
    for name in columns.keys() - signature.input_names:
        # An unknown tensor's first axis means nothing, so it must not be what the error names.
        return _one_item(signature, {name: columns[name]}, parameters)
    count = len(next(iter(columns.values())))
    limits.check_items(count)
    check_first_axis(version, count)
    return check_columns(signature, columns, count, parameters)
