"""Sending a version to a server, and waiting until a worker has tried it."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchline.client.connection import Connection
from batchline.client.management import Remote
from batchline.codecs.files.source_files import SourceLimits, gather, link
from batchline.core.config.options import to_data
from batchline.core.config.version_config import MAX_CONFIG_BYTES, parse_config, read_config
from batchline.core.errors import BatchlineError
from batchline.core.names import check_name

# How long a worker has to appear, unless the caller has a timeout of its own.
_WORKER_WAIT_SECONDS = 60


def send_version(
    connection: Connection,
    name: str,
    source: str | os.PathLike[str],
    config: Mapping[str, Any] | str | os.PathLike[str] | None,
    trust_code: bool,
) -> int:
    """The new version's number. Archives and other tools' folders are the server's to read."""
    if isinstance(config, str | os.PathLike):
        with Path(config).open("rb") as file:
            given = read_config(file.read(MAX_CONFIG_BYTES + 1))
    else:
        given = parse_config(dict(config or {}))
    if isinstance(source, str) and (source.startswith("hf:") or "://" in source):
        body = {"source": source, "config": to_data(given), "trust_code": trust_code}
        route = f"models/{check_name(name, 'model')}/versions"
        return int(connection.call("POST", route, patient=True, json=body)["version"])
    path = Path(source)
    with TemporaryDirectory() as scratch:
        version = Remote(connection).add_version(
            name,
            link(gather([path], SourceLimits()), Path(scratch)),
            given,
            origin=path.resolve().name,
            trust_code=trust_code,
            progress=lambda _: None,
        )
    return int(version["version"])


class Patience:
    """Paces the looks at a pending version. `tell` hears, once each, why it has to wait."""

    def __init__(self, timeout: float | None, tell: Callable[[str], object]) -> None:
        self._timeout = timeout
        self._tell = tell
        self._told: set[str] = set()
        self._started = self._worker_seen = time.monotonic()

    def pause(self, version: Mapping[str, Any]) -> float:
        """Seconds until the next look; 0 once it is ready. Raises if it failed, or time is up."""
        ref, warning = f"{version['model']}@{version['version']}", version["warning"]
        if version["status"] == "failed":
            raise BatchlineError(f"{ref} failed: {version['error']}")
        if version["status"] != "pending":
            return 0
        now = time.monotonic()
        waited = now - self._started
        if not warning:
            self._worker_seen = now
        deserted = now - self._worker_seen >= _WORKER_WAIT_SECONDS
        if deserted if self._timeout is None else waited >= self._timeout:
            reason = warning or "a worker has yet to finish loading it"
            raise BatchlineError(f"{ref} is stored and still pending: {reason}")
        news = warning or ("a worker is loading it" if waited > 5 else "")
        if news and news not in self._told:
            self._told.add(news)
            self._tell(f"waiting for {ref}: {news}")
        return min(0.05 + waited / 50, 1)
