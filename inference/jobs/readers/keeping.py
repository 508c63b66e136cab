"""Chooses the columns that are written beside the results, where the option `keep` names none."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from batchline.codecs.files.table_layout import TableLayout
from batchline.core.data.columns import is_index

# As the option `keep`, it stands for every column.
EVERY_COLUMN = "*"
# As customer_id, Order ID, id_client, PassengerId and customerID; but not paid or GRID.
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_]))|[a-z0-9](Id|ID)$")
_MAX_IDS = 8
_LONGEST_ID = 200

# Gives the first cells of the column at a position.
ColumnSample = Callable[[int], Sequence[object]]


def id_columns(layout: TableLayout, sample: ColumnSample) -> list[int]:
    """Return the columns by which a user would know a row, if none is named `id`.

    They are those whose names say so or, failing that, a first column whose cells all differ. One
    that feeds an input is the last choice.
    """
    names, fed = layout.names, layout.fed
    if layout.id is not None:
        return []
    named = [at for at, name in enumerate(names) if is_id_name(name)][:_MAX_IDS]
    first = [at for at, name in enumerate(names) if not is_index(name)][:1]
    chosen = [at for at in named if at not in fed]
    chosen = chosen or [at for at in first if at not in fed and _are_ids(sample(at))] or named
    return [at for at in chosen if names.count(names[at]) == 1]


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def in_full(ids: pa.Array) -> pa.Array:
    """Write out ids that are doubles, as pandas stores those with gaps. Arrow would give 1e+10."""
    if not pa.types.is_float64(ids.type):
        return ids
    ids = pc.if_else(pc.is_nan(ids), None, ids)
    whole = pc.and_(pc.equal(pc.trunc(ids), ids), pc.less_equal(pc.abs(ids), 2.0**53))
    digits = pc.if_else(whole, ids, None).cast(pa.int64()).cast(pa.string())
    return pc.coalesce(digits, ids.cast(pa.string()))


def _are_ids(cells: Sequence[object]) -> bool:
    texts = {str(cell) for cell in cells if isinstance(cell, str | int)}
    return len(texts) == len(cells) and all(0 < len(text) <= _LONGEST_ID for text in texts)


def distinct_names(names: Sequence[str], columns: Sequence[int]) -> dict[int, str]:
    """Name columns as pandas does: `Unnamed: 0` if one has no name, and `a.1` for a second a."""
    chosen: dict[str, int] = {}
    given, repeats = set(names), Counter[str]()
    for at in columns:
        name = first = names[at] or f"Unnamed: {at}"
        while name in chosen or (name != names[at] and name in given):
            repeats[first] += 1
            name = f"{first}.{repeats[first]}"
        chosen[name] = at
    return {at: name for name, at in chosen.items()}
