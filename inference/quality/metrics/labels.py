"""Reads labels as people save them, and matches them to a model's classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import Array
from batchline.core.errors import BadRequest
from inference.jobs.readers import numbers
from inference.jobs.readers.keeping import in_full
from inference.jobs.readers.tables import decoded, is_number

Label = str | int | float | bool
Column: TypeAlias = pa.Array | pa.ChunkedArray | Array | Sequence[object]

# A comma before three digits may separate thousands, so it is no decimal mark here.
_NUMBER = re.compile(r"[+-]?[0-9]{1,40}(\.[0-9]{0,40}|,[0-9]{1,2})?(e[+-]?[0-9]{1,3})?")
_POINT = numbers.Notation()
_NUMBERS = TensorSpec("label", "FP64", ())


def text_of(label: Label) -> str:
    """Return a class or a label as text, with `true` and `false` in lower case."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def key_of(label: Label) -> str | Decimal:
    """Return what two spellings of one label share: 1, "1.0", true and " Yes" have one key."""
    text = " ".join(unicodedata.normalize("NFC", text_of(label)).casefold().split())
    if text in numbers.BOOLEANS:
        return Decimal(numbers.BOOLEANS[text])
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


class ClassIndex:
    """Finds the class that a label stands for.

    The exact spelling wins. Another spelling matches unless it fits two classes.
    """

    def __init__(self, classes: Sequence[Label]) -> None:
        self._exact = {text_of(name): at for at, name in enumerate(classes)}
        keys = [key_of(name) for name in classes]
        counts = Counter(keys)
        self._alike = {key: at for at, key in enumerate(keys) if counts[key] == 1}

    def find(self, label: Label) -> int | None:
        text = text_of(label)
        found = self._exact.get(text, self._exact.get(text.strip()))
        return self._alike.get(key_of(text)) if found is None else found


def as_arrow(column: Column) -> pa.Array:
    """Return a column as one Arrow array. A numpy matrix becomes a list for each row."""
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return decoded(column if isinstance(column, pa.Array) else pa.array(column))


def distinct(column: pa.Array) -> tuple[list[str], Array]:
    """Return a column's distinct values as text, and each row's index into them, or -1 for null."""
    try:
        texts = in_full(column).cast(pa.large_string()).dictionary_encode()
    except pa.ArrowException:
        raise BadRequest(f"expected one text or number a row, not {column.type}") from None
    return texts.dictionary.to_pylist(), texts.indices.fill_null(-1).to_numpy()


def as_numbers(column: pa.Array, notation: numbers.Notation = _POINT) -> tuple[Array, Array]:
    """Return labels as doubles, with NaN where one is no finite number, and a mask of the empty."""
    if is_number(column.type) or pa.types.is_boolean(column.type):
        values = pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return np.where(np.isinf(values), np.nan, values), np.isnan(values)
    spellings, codes = distinct(column)
    texts = pa.array([*spellings, ""], pa.large_string())
    texts = pc.replace_substring(texts, "\u2212", "-")
    values, unread = numbers.read_column(texts, _NUMBERS, notation)
    return np.where(unread, np.nan, values)[codes], numbers.absent_cells(texts)[codes]
