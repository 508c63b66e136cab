"""Lists a job's failed rows, from the results that it has saved."""

from functools import lru_cache
from typing import Any, NamedTuple

import orjson

from inference.jobs.parts import read_part
from inference.jobs.results import ERROR_CODE, LINE
from inference.models import Job

_LONGEST_LABEL, _LONGEST_MESSAGE = 80, 500


class FailedRow(NamedTuple):
    """A row's number and its error. `label` is its id, or else its first kept cell, if any."""

    row: int
    label: str
    code: str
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
    labels = table.column_names[1 : table.column_names.index("status")][:1]
    return tuple(
        _failed(row["row"], labels and row[labels[0]], row[ERROR_CODE], row["error"])
        for row in table.select(["row", *labels, ERROR_CODE, "error"]).to_pylist()
    )


def _of_line(entry: dict[str, Any]) -> FailedRow:
    row, error = entry["row"], entry["error"]
    has_id = entry["id"] != str(row - 1)
    label = entry["id"] if has_id else next(iter(entry.get("kept", {}).values()), None)
    message = ": ".join(filter(None, (error.get("path"), error["message"])))
    return _failed(row, label, error["code"], message)


def _failed(row: int, label: object, code: str, message: str) -> FailedRow:
    text = "" if label in (None, []) else str(label)
    return FailedRow(row, text[:_LONGEST_LABEL], code, message[:_LONGEST_MESSAGE])
