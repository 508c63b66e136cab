"""Reads a version's drift, and sets the reference that its log is compared with."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Protocol

from batchline.client.inputs import as_names
from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry
from batchline.client.optimizing import as_file
from batchline.client.versions import number_of
from batchline.core.errors import BadRequest, BatchlineError, encodable
from batchline.core.formatting import plain_text
from batchline.core.names import parse_ref

logger = logging.getLogger(__name__)


class DriftService(Protocol):
    """Measures drift, and manages references. `LocalDrift` and `RemoteDrift` implement it."""

    def drift(
        self, ref: str, since: datetime | None, until: datetime | None, details: bool
    ) -> Data:
        """Compare a period of a version's log with its reference."""

    def reference(self, ref: str) -> Data:
        """Describe a version's reference, and its latest upload."""

    def upload(self, ref: str, file: Path, options: Mapping[str, Any]) -> Data:
        """Start to make a file the reference, without waiting. `options` say how to read it."""

    def ignore(self, ref: str, columns: Sequence[str]) -> Data:
        """Choose the columns that never count as drifted."""

    def remove(self, ref: str) -> None:
        """Delete the statistics of a version's file."""


class RemoteDrift:
    """Implements `DriftService` with a server's management API."""

    def __init__(self, registry: RemoteRegistry) -> None:
        self._call = registry.connection.call

    def drift(
        self, ref: str, since: datetime | None, until: datetime | None, details: bool
    ) -> Data:
        query = {
            name: time.replace(tzinfo=time.tzinfo or timezone.utc).isoformat()
            for name, time in (("since", since), ("until", until))
            if time
        }
        query |= {"details": "true"} if details else {}
        return dict(self._call("GET", _route(ref, "drift"), params=query))

    def reference(self, ref: str) -> Data:
        return dict(self._call("GET", _route(ref)))

    def upload(self, ref: str, file: Path, options: Mapping[str, Any]) -> Data:
        # Learn that the key or the version is wrong before sending the file, not after.
        self.reference(ref)
        given = {name: value for name, value in options.items() if value}
        with file.open("rb") as opened:
            files = {"file": (encodable(file.name), opened)}
            return dict(self._call("POST", _route(ref), no_timeout=True, data=given, files=files))

    def ignore(self, ref: str, columns: Sequence[str]) -> Data:
        return dict(self._call("PATCH", _route(ref), json={"ignored": list(columns)}))

    def remove(self, ref: str) -> None:
        self._call("DELETE", _route(ref))


def drift(
    registry: RemoteRegistry,
    ref: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    details: bool = False,
) -> Data:
    """Return how far a version's logged inputs and outputs have moved from its reference.

    Each of its `columns` has a `name`, a `score` and whether it has `drifted`. The period is by
    default the last day. `details` adds the distributions, and the hourly scores.
    """
    return RemoteDrift(registry).drift(ref, since, until, details)


def reference(registry: RemoteRegistry, ref: str) -> Data:
    """Return what a version's log is compared with: its example, a file, or nothing."""
    return RemoteDrift(registry).reference(ref)


def set_reference(
    registry: RemoteRegistry,
    ref: str,
    data: Any,
    *,
    columns: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    progress: Callable[[str], object] = logger.info,
) -> Data:
    """Run rows through a version, keep only their statistics as its reference, and return that.

    `data` is a file, a folder, a DataFrame, an array or a list. Of data in memory, 10,000 rows are
    drawn. The other options are a job's, and say how to read a file.
    """
    if data is None:
        raise BadRequest("expected a file, a DataFrame, an array or a list", "data")
    name, number = number_of(registry, ref)
    options = {"sheet": sheet, "encoding": encoding, "decimal": decimal, "date_order": date_order}
    with as_file(registry, name, number, data) as file:
        assert file
        given = options | {"columns": as_names(columns)}
        return upload_and_wait(RemoteDrift(registry), f"{name}@{number}", file, given, progress)


def ignore_drift(registry: RemoteRegistry, ref: str, columns: Sequence[str]) -> Data:
    """Choose the columns that never count as drifted, in place of those chosen before."""
    return RemoteDrift(registry).ignore(ref, as_names(columns))


def remove_reference(registry: RemoteRegistry, ref: str) -> None:
    """Delete the statistics that `set_reference` kept, so that the example counts again."""
    RemoteDrift(registry).remove(ref)


def upload_and_wait(
    service: DriftService,
    ref: str,
    file: Path,
    options: Mapping[str, Any],
    progress: Callable[[str], object],
) -> Data:
    """Make a file the reference, and return that. Raise BatchlineError if the file fails."""
    found, began, told = service.upload(ref, file, options), time.monotonic(), set()
    ref, own = f"{found['model']}@{found['version']}", (found["upload"] or {}).get("id")
    while (upload := found["upload"]) and upload["id"] == own:
        for news in [*(f"note: {note}" for note in upload["notes"]), upload["warning"]]:
            if news and news not in told:
                told.add(news)
                progress(plain_text(news))
        if upload["status"] == "done":
            return found
        if upload["status"] == "failed":
            raise BatchlineError(plain_text(upload["error"]), plain_text(file.name))
        time.sleep(min(0.1 + (time.monotonic() - began) / 50, 1))
        found = service.reference(ref)
    raise BatchlineError(f"someone has replaced or removed the reference of {ref} meanwhile")


def _route(ref: str, what: str = "reference") -> str:
    name, target = parse_ref(ref)
    return f"models/{name}/versions/{target}/{what}"
