"""Sends the true labels of a model's items, and reads the metrics that they give."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry
from batchline.codecs.files.folders import as_one_file
from batchline.core.errors import BadRequest, encodable
from batchline.core.names import parse_ref

_ITEMS_PER_REQUEST = 1000


def feedback(registry: RemoteRegistry, name: str, items: Iterable[Mapping[str, Any]]) -> Data:
    """Send labels, each a dict of `request_id`, `id` and `label`, or a DataFrame of those columns.

    Return the numbers `accepted` and `failed`, and in `items` a result for each. A later label
    replaces an earlier one.
    """
    reply: Data = {"model": parse_ref(name).model, "accepted": 0, "failed": 0, "items": []}
    rest = iter(_rows(items))
    while some := list(islice(rest, _ITEMS_PER_REQUEST)):
        try:
            body = msgspec.json.encode({"items": some}, enc_hook=_plain)
        except UnicodeError as error:
            raise BadRequest(f"cannot write the labels as JSON: {error}") from error
        headers = {"Content-Type": "application/json"}
        part = registry.connection.call(
            "POST", _route(name, "feedback"), repeatable=True, content=body, headers=headers
        )
        for field in ("accepted", "failed", "items"):
            reply[field] += part[field]
    return reply


def feedback_file(
    registry: RemoteRegistry, /, name: str, path: "str | os.PathLike[str]", **options: Any
) -> Data:
    """Send a table of labels, and return how many rows were `accepted`, `empty` and `failed`.

    `options` are `label`, which names that column, and `sheet`, `encoding`, `decimal` and
    `input_format`.
    """
    form = {field: value for field, value in options.items() if value}
    with as_one_file(Path(path)) as one, one.open("rb") as file:
        files = {"file": (encodable(one.name), file)}
        route = _route(name, "feedback/file")
        return dict(
            registry.connection.call(
                "POST", route, no_timeout=True, repeatable=True, data=form, files=files
            )
        )


def quality(registry: RemoteRegistry, name: str, refresh: bool = True) -> Data:
    """Return each version's metrics on the items that have labels, in all and over time.

    Without `refresh`, return at once what was last computed.
    """
    method = "POST" if refresh else "GET"
    route = _route(name, "quality")
    return dict(registry.connection.call(method, route, no_timeout=True, repeatable=True))


def _route(name: str, action: str) -> str:
    return f"models/{parse_ref(name).model}/{action}"


def _rows(items: Any) -> Iterable[Any]:
    """Return the items, or the rows of a pandas, polars or Arrow table."""
    if isinstance(items, str | os.PathLike | Mapping):
        raise BadRequest("expected a list of dicts, or a DataFrame; for a file, use feedback_file")
    if hasattr(items, "iloc"):
        rows = items.astype(object).where(items.notna(), None).to_dict("records")
    elif to_rows := getattr(items, "to_dicts", getattr(items, "to_pylist", None)):
        rows = to_rows()
    else:
        return items  # type: ignore[no-any-return]
    return ({n: _whole(row[n]) for n in ("request_id", "id", "label") if n in row} for row in rows)


def _whole(value: Any) -> Any:
    """Undo what a gap does to a column of integers."""
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and abs(value) <= 2**53 else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise BadRequest(f"expected a text, a number or a boolean, not {type(value).__name__}")
