"""Lists a job's failed rows, from the results that it has saved."""

from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from inference.jobs.parts import read_part
from inference.jobs.results import ERROR_CODE, LINE
from inference.models import Job

_LONGEST_LABEL, _LONGEST_MESSAGE = 80, 500


class FailedRow(NamedTuple):
    """A row's number and its error. `label` is its cell of `column`: the id, or a kept one."""

    row: int
    column: str
    label: str
    message: str


def failed_rows(job: Job, skip: int, count: int) -> list[FailedRow]:
    """Return `count` of the failed rows, after the first `skip`. Only parts with those are read."""
    found: list[FailedRow] = []
    for name, counts in job.parts.filter(pass_number=job.passes).values_list(
        "file", "error_counts"
    ):
        failed = sum(counts.values())
        if skip < failed and len(found) < count:
            found += _in_part(job.uid, name, skip, count - len(found))
        skip = max(skip - failed, 0)
    return found


# A part never changes, and a page that is open asks again every few seconds.
@lru_cache(256)
def _in_part(uid: str, name: str, skip: int, count: int) -> tuple[FailedRow, ...]:
    table = read_part(uid, name)
    table = table.filter(table[ERROR_CODE].is_valid()).slice(skip, count)
    if table.column_names == [ERROR_CODE, LINE]:
        return tuple(_of_line(orjson.loads(line)) for line in table[LINE].to_pylist())
    labels = table.column_names[1 : table.column_names.index("status")][:2]
    return tuple(
        _failed(row.pop("row"), row.pop("error"), row)
        for row in table.select(["row", "error", *labels]).to_pylist()
    )


def _of_line(entry: dict[str, Any]) -> FailedRow:
    error = entry["error"]
    message = ": ".join(filter(None, (error.get("path"), error["message"])))
    return _failed(entry["row"], message, {"id": entry["id"]} | entry.get("kept", {}))


def _failed(row: int, message: str, cells: dict[str, Any]) -> FailedRow:
    # The default id only repeats the row's number.
    if cells.get("id") == str(row - 1) and len(cells) > 1:
        del cells["id"]
    column, label = next(iter(cells.items()), ("", None))
    text = "" if label is None else str(label)
    return FailedRow(
        row, column[:_LONGEST_LABEL], text[:_LONGEST_LABEL], message[:_LONGEST_MESSAGE]
    )
