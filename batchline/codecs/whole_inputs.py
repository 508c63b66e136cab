"""Inputs from a caller who does not know the signature: one item, a stack of them, or a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchline.codecs.binding import check_first_axis
from batchline.codecs.json_items import main_input
from batchline.core.checks import check_columns, check_rows
from batchline.core.errors import BadRequest
from batchline.core.items import Items
from batchline.core.limits import Limits
from batchline.core.parameters import Parameters
from batchline.core.signature import Signature
from batchline.core.versions import Version


def bind_whole(
    version: Version, inputs: Mapping[str, Any], table: bool, parameters: Parameters, limits: Limits
) -> Items:
    """Arrays or nested values of the signature's rank are one item; one more axis counts items.

    In a `table` the first axis always counts them.
    """
    signature = version.signature
    inputs = _of_table(signature, inputs) if table else inputs
    given = {name: value for name, value in inputs.items() if value is not None}
    extra = {_rank(given[s.name]) - len(s.shape) for s in signature.inputs if s.name in given}
    known = signature.input_names.issuperset(inputs)
    if not table and (extra != {1} or version.whole_tensors or not known):
        return check_rows(signature, [inputs], [parameters])
    lengths = {name: len(value) if _rank(value) else 0 for name, value in given.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{length} in {name}" for name, length in lengths.items())
        raise BadRequest(f"expected a row an item in every input, got {listed}")
    count = max(lengths.values(), default=0)
    limits.check_items(count)
    check_first_axis(version, count)
    if all(isinstance(value, np.ndarray) for value in given.values()):
        return check_columns(signature, given, count, parameters)
    rows = [{name: value[at] for name, value in given.items()} for at in range(count)]
    return check_rows(signature, rows, [parameters] * count)


def _of_table(signature: Signature, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Columns go by their names, or else in order into the one vector that a version takes."""
    unknown = [name for name in columns if name not in signature.input_names]
    if not unknown:
        return columns
    spec, arrays = main_input(signature), list(columns.values())
    vector = spec and len(spec.shape) == 1 and len(unknown) == len(arrays)
    numbers = all(isinstance(array, np.ndarray) and array.ndim == 1 for array in arrays)
    if not (spec and vector and numbers and len({len(array) for array in arrays}) == 1):
        more = ", or only columns of numbers with none missing" if vector else ""
        names = ", ".join(known.name for known in signature.inputs[:20])
        raise BadRequest(f"unknown column; expected {names}{more}", unknown[0][:256])
    # numpy would make floats of large integers that stand beside floats, and numbers of booleans.
    if len({array.dtype.kind for array in arrays}) > 1:
        arrays = [array.astype(object) for array in arrays]
    return {spec.name: np.stack(arrays, axis=1)}


def _rank(value: object) -> int:
    rank = 0
    while isinstance(value, list):
        rank, value = rank + 1, value[0] if value else None
    return rank + (value.ndim if isinstance(value, np.ndarray) else 0)
