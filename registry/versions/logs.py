"""Reads a version's log, for the admin, the management API and the CLI."""

import re
from datetime import UTC, datetime
from typing import TypedDict

from batchline.core.errors import BadRequest
from batchline.store.connection import REDIS_ERRORS, unavailable
from batchline.store.telemetry.version_logs import LogLine, read_lines
from registry.models import ModelVersion
from registry.redis_client import shared_redis


class LogLineData(TypedDict):
    """One line of a version's log. A line of `progress` tells how far a build has come."""

    time: str
    host: str
    text: str
    progress: bool


class LogData(TypedDict):
    """Lines of a version's log, oldest first. Send `cursor` as `after` to get those that follow."""

    model: str
    version: int
    lines: list[LogLineData]
    cursor: str


def read_log(version: ModelVersion, after: str = "", limit: int | None = None) -> LogData:
    """Return the lines after a cursor, or only the last `limit` of them."""
    if after and not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}", after):
        raise BadRequest("expected the cursor of an earlier reply", "after")
    try:
        lines, cursor = read_lines(shared_redis(), version.uid, after, limit)
    except REDIS_ERRORS as error:
        raise unavailable(error) from error
    return {
        "model": version.model.name,
        "version": version.number,
        "lines": [_describe(line) for line in lines],
        "cursor": cursor,
    }


def _describe(line: LogLine) -> LogLineData:
    time = datetime.fromtimestamp(line.at_ms / 1000, UTC).isoformat(timespec="milliseconds")
    return {
        "time": time.replace("+00:00", "Z"),
        "host": line.host,
        "text": line.text,
        "progress": line.progress,
    }
