"""Reads a server's reports: its status, its traffic, its use and its failed items."""

from datetime import date
from typing import Any
from urllib.parse import quote

from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry


def status(registry: RemoteRegistry) -> Data:
    """Return the server's models, workers and queues, and the `problems` that it has."""
    return dict(_read(registry, ["status"]))


def traffic(
    registry: RemoteRegistry, name: str = "", period: str = "hour", version: int | None = None
) -> Data:
    """Return every model's recent traffic, or one model's over an hour, a day or a week."""
    if not name:
        return dict(_read(registry, ["overview"]))
    return dict(_read(registry, ["models", name, "traffic"], period=period, version=version))


def usage(
    registry: RemoteRegistry,
    name: str = "",
    since: date | str | None = None,
    until: date | str | None = None,
) -> Data:
    """Return items, compute time and stored bytes by team and by key, of all models or of one.

    `since` and `until` are the first and the last day, by default of the last 30.
    """
    days = {"since": since and str(since), "until": until and str(until)}
    return dict(_read(registry, ["usage"], model=name, **days))


def failures(
    registry: RemoteRegistry, name: str = "", code: str = "", limit: int = 20
) -> list[Data]:
    """List the latest failed items with their causes, of every model or of one."""
    path = ["models", name, "failures"] if name else ["failures"]
    return list(_read(registry, path, code=code, limit=limit)["results"])


def lookup(registry: RemoteRegistry, request_id: str) -> Data:
    """Return what is known of a request: its version, its key, and why items failed.

    If the key may read the prediction log, `logged` has its items, and an item's own id works too.
    """
    return dict(_read(registry, ["lookup", request_id]))


def _read(registry: RemoteRegistry, path: list[str], **query: object) -> Any:
    route = "/".join(quote(part, safe="", errors="replace") for part in path)
    given = {name: value for name, value in query.items() if value}
    return registry.connection.call("GET", route, params=given)
