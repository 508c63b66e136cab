"""Keeps the latest lines of each version's log, in a stream for each version.

When all logs together pass `MAX_BYTES`, the one that has been quiet for longest is deleted.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import redis

from batchline.store.keys import PREFIX
from batchline.store.scripts import Script

MAX_LINES = 2000
MAX_BYTES = 32 << 20
# Counted from a log's latest line.
_KEPT_SECONDS = 7 * 86400
_DELETED_SECONDS = 3600

_ADD = Script("version_log", adds_work=True)
_DELETE = Script("version_log")


class LogLine(msgspec.Struct):
    """One line of a version's log, with the time and the host at which it was written."""

    at_ms: int
    host: str
    text: str
    # Whether it tells how far a build has come, which `register` shows.
    progress: bool = False
    format: int = 1


def add_lines(client: redis.Redis, uid: str, lines: Iterable[LogLine]) -> None:
    encoded = [msgspec.json.encode(line).decode() for line in lines]
    bounds = {"max_lines": MAX_LINES, "max_bytes": MAX_BYTES, "seconds": _KEPT_SECONDS}
    _ADD.run(client, {"uid": uid, "lines": encoded, **bounds})


def read_lines(
    client: redis.Redis, uid: str, after: str = "", limit: int | None = None
) -> tuple[list[LogLine], str]:
    """Return the last `limit` lines after a cursor, oldest first, and the cursor after them."""
    after = after or "0-0"
    try:
        entries: Any = client.xrevrange(f"{PREFIX}log:{uid}", min=f"({after}", count=limit)
    except redis.ResponseError as error:
        if not str(error).startswith("WRONGTYPE"):
            raise
        # The version has just been deleted.
        entries = []
    lines = [msgspec.json.decode(fields[b"line"], type=LogLine) for _, fields in reversed(entries)]
    return lines, entries[0][0].decode() if entries else after


def delete_log(client: redis.Redis, uid: str) -> None:
    """Delete a version's log, and refuse its lines for the next hour."""
    _DELETE.run(client, {"uid": uid, "delete": True, "seconds": _DELETED_SECONDS})
