"""Finds a request's items in the log, by the request's id or by an id that its caller chose."""

from collections.abc import Callable
from typing import Any, TypedDict

import orjson
import pyarrow as pa

from batchline.core.errors import encodable
from inference.jobs.results import as_json
from inference.quality.log import reader
from inference.quality.log.entry import LONGEST_ID, Source
from inference.quality.log.schema import (
    INPUT,
    OUTPUT,
    shown_tensors,
    with_short_floats,
    without_quotes,
)
from registry.models import ModelVersion
from registry.queries.describe import Time

MAX_ITEMS = 1000
_MAX_BYTES = 4 * 2**20


class LoggedItem(TypedDict):
    """An item in the prediction log. `pipeline` and `step` are null unless it was a step's."""

    request_id: str
    id: str
    index: int
    client_id: str | None
    time: Time
    model: str
    version: int
    key: str
    source: Source
    pipeline: str | None
    step: str | None
    status: str
    error_code: str | None
    error: str | None
    parameters: dict[str, Any]
    inputs: dict[str, Any]
    outputs: dict[str, Any]


def find(id: str, may_see: Callable[[str], bool]) -> tuple[list[LoggedItem], bool]:
    """Return the items that an id names, and whether there are more than these.

    The latest request comes first, and in it what its caller got, before steps and copies.
    """
    ids, room = [encodable(id)[:LONGEST_ID]], _MAX_BYTES
    found: list[LoggedItem] = []
    versions = [v for v in reader.logged_versions().reverse() if may_see(v.model.name)]
    for version in versions:
        for table in reader.read(
            version, sources=reader.ALL, request_ids=ids, own=ids, newest_first=True
        ):
            table = table.sort_by([("time", "descending"), ("index", "ascending")])
            count = min(MAX_ITEMS - len(found), max(room * len(table) // table.nbytes, not found))
            found += _items(version, taken := table.slice(0, count))
            room -= taken.nbytes
            if count < len(table):
                return _in_order(found), True
    return _in_order(found), False


def _in_order(items: list[LoggedItem]) -> list[LoggedItem]:
    items.sort(key=lambda item: (reader.ALL.index(item["source"]), item["index"]))
    # A stored request's parts differ a little in their times.
    times = {item["request_id"]: item["time"] for item in items}
    items.sort(key=lambda item: (times[item["request_id"]], item["request_id"]), reverse=True)
    return items


def _items(version: ModelVersion, table: pa.Table) -> list[LoggedItem]:
    tensors, items = shown_tensors(version), []
    table = with_short_floats(without_quotes(version, table))
    for row in orjson.loads(as_json(table.to_pylist(), orjson.OPT_UTC_Z)):
        row |= {"model": version.model.name, "version": version.number}
        row["parameters"] = orjson.loads(row["parameters"] or "{}")
        for field, prefix in (("inputs", INPUT), ("outputs", OUTPUT)):
            given = [name for name in tensors if name.startswith(prefix) and row[name] is not None]
            row[field] = {tensors[name].name: row[name] for name in given}
        item: Any = {name: row[name] for name in LoggedItem.__annotations__}
        items.append(item)
    return items
