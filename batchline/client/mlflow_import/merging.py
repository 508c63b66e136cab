"""Decides which of MLflow's values to take, without undoing a change that was made in batchline."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Merge(NamedTuple):
    """The outcome of comparing both sides with what was last imported. None stands for absent."""

    # MLflow's values that batchline is to take.
    changes: dict[str, Any]
    # The keys that both sides have changed, and that stay as they are in batchline.
    conflicts: list[str]
    # What counts as last imported, once the changes are made.
    imported: dict[str, Any]


def merge(
    imported: Mapping[str, Any], theirs: Mapping[str, Any], ours: Mapping[str, Any], overwrite: bool
) -> Merge:
    """Merge in three ways. With `overwrite`, MLflow's value wins wherever the two sides differ."""
    result = Merge({}, [], dict(theirs))
    for key in sorted(imported.keys() | theirs.keys()):
        before, there, here = imported.get(key), theirs.get(key), ours.get(key)
        if here == there:
            continue
        if here == before or overwrite:
            result.changes[key] = there
        elif there != before:
            result.conflicts.append(key)
            result.imported[key] = before
    return result
