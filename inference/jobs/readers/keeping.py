"""Chooses the columns that are written beside the results, where the option `keep` names none."""

import re
from collections.abc import Sequence

from batchline.codecs.files.table_layout import TableLayout
from batchline.core.data.columns import is_index

# As the option `keep`, it stands for every column.
EVERY_COLUMN = "*"
# As customer_id, Order ID, id_client, PassengerId and customerID; but not paid or GRID.
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_]))|[a-z0-9](Id|ID)$")
_MAX_IDS = 8


def id_columns(layout: TableLayout, headed: bool) -> list[int]:
    """Return the columns by which a user would know a row, if none is named `id`.

    They are those whose names say so or, failing that, a first column that feeds no input.
    """
    names = layout.names
    if layout.id is not None or not headed:
        return []
    named = [at for at, name in enumerate(names) if _ID_NAME.search(name)][:_MAX_IDS]
    unfed = [at for at in named if at not in layout.fed]
    first = next((at for at, name in enumerate(names) if not is_index(name)), None)
    chosen = unfed or ([] if first is None or first in layout.fed else [first]) or named
    return [at for at in chosen if names.count(names[at]) == 1]


def distinct_names(names: Sequence[str], columns: Sequence[int]) -> dict[int, str]:
    """Name columns as pandas does: `Unnamed: 0` if one has no name, and `a.1` for a second a."""
    chosen: dict[str, int] = {}
    given = set(names)
    for at in columns:
        name = first = names[at] or f"Unnamed: {at}"
        repeat = 0
        while name in chosen or (name != names[at] and name in given):
            name = f"{first}.{(repeat := repeat + 1)}"
        chosen[name] = at
    return {at: name for name, at in chosen.items()}
