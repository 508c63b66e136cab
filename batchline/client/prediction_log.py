"""Describes a model's prediction log on a server, exports it, and deletes from it."""

import os
import secrets
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from pathlib import Path

from batchline.client.blocking import finish_each
from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry
from batchline.core.errors import BadRequest
from batchline.core.names import check_name

_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "jsonl"}


def log_status(registry: RemoteRegistry, name: str) -> list[Data]:
    """List what each version of a model logs, keeps and has dropped."""
    return list(registry.connection.call("GET", _route(name))["versions"])


def export_log(
    registry: RemoteRegistry,
    name: str,
    path: str | os.PathLike[str],
    *,
    version: int | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    source: str | None = None,
    status: str | None = None,
) -> Path:
    """Write a period of a model's prediction log to a Parquet, CSV or JSON Lines file.

    A time with no zone is in UTC.
    """
    query: Data = {
        "format": format_of(path),
        "version": version,
        "source": source,
        "status": status,
    }
    for field, time in (("since", since), ("until", until)):
        query[field] = time and time.replace(tzinfo=time.tzinfo or timezone.utc).isoformat()
    given = {field: value for field, value in query.items() if value is not None}
    chunks = registry.connection.chunks("GET", f"{_route(name)}/export", params=given)
    return write_whole(Path(path), finish_each(chunks))


def delete_from_log(registry: RemoteRegistry, name: str, ids: str | Sequence[str]) -> int:
    """Remove requests or items from a model's prediction log by id, and return how many rows."""
    body = {"ids": [ids] if isinstance(ids, str) else list(ids)}
    route = f"{_route(name)}/delete"
    return int(registry.connection.call("POST", route, json=body, no_timeout=True)["rows"])


def format_of(path: str | os.PathLike[str]) -> str:
    """Return the format that a file's suffix names."""
    if form := _FORMATS.get(Path(path).suffix.lower()):
        return form
    raise BadRequest("expected a name that ends in .parquet, .csv or .jsonl", os.fspath(path))


def write_whole(path: Path, blocks: Iterable[bytes]) -> Path:
    """Write a file so that it appears whole or not at all."""
    part = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with part.open("wb") as file:
            file.writelines(blocks)
        return part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def _route(name: str) -> str:
    return f"models/{check_name(name, 'model')}/log"
