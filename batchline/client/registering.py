"""Sends a version to a server, and waits until a worker has inspected it."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from batchline.client.connection import Connection
from batchline.client.example.files import sample_file
from batchline.client.example.sampling import sample_example
from batchline.client.interfaces import Data, Registry
from batchline.client.management import RemoteRegistry
from batchline.client.saving import SavedModel, save_model
from batchline.codecs.files.source_files import SourceLimits, gather, link
from batchline.core.config.inferred import inferred_settings
from batchline.core.config.options import to_data
from batchline.core.config.version_config import (
    MAX_CONFIG_BYTES,
    VersionConfig,
    parse_config,
    read_config,
)
from batchline.core.errors import BadRequest, BatchlineError, Conflict, NotFound, RetryLater
from batchline.core.formatting import plain_text
from batchline.core.metadata import Registration
from batchline.core.names import check_name
from batchline.core.samples.matching import for_config
from batchline.core.samples.sample import TrainingSample

# How long a worker has to appear, unless the caller has a timeout of its own.
WORKER_WAIT_SECONDS = 60


def send_version(
    connection: Connection,
    name: str,
    source: Any,
    config: Mapping[str, Any] | str | os.PathLike[str] | None,
    trust_code: bool,
    registration: Registration,
    example: Any,
    keep_rows: bool,
) -> int:
    """Upload a version, and return its number without waiting for its inspection.

    `source` is paths, an address or a model in memory. The server unpacks archives and reads other
    tools' folders. It also downloads a URL or an `hf:` source itself.
    """
    if isinstance(config, str | os.PathLike):
        with Path(config).open("rb") as file:
            given = read_config(file.read(MAX_CONFIG_BYTES + 1))
    else:
        given = parse_config(dict(config or {}))
    if isinstance(source, str) and (source.startswith("hf:") or "://" in source):
        body = {"source": source, "config": to_data(given), "trust_code": trust_code}
        body |= to_data(replace(registration, sample=_sample(example, None, given, keep_rows)))
        route = f"models/{check_name(name, 'model')}/versions"
        return int(connection.call("POST", route, no_timeout=True, json=body)["version"])
    with TemporaryDirectory() as scratch:
        folder, saved, chosen = Path(scratch), None, given
        if isinstance(source, str | os.PathLike | list | tuple):
            paths = [*map(Path, source)] if isinstance(source, list | tuple) else [Path(source)]
            link(gather(paths, SourceLimits()), folder)
            origin = ", ".join(path.resolve().name for path in paths)
        elif isinstance(example, str | os.PathLike):
            raise BadRequest(
                "a model in memory takes an example in memory; give texts as a list", "example"
            )
        else:
            saved = save_model(source, folder, example, trust_code)
            completed, origin = saved.configured(given), f"{type(source).__name__} in memory"
            registration = replace(registration, inferred=inferred_settings(given, completed))
            given = completed
        version = RemoteRegistry(connection).add_version(
            name,
            folder,
            given,
            origin=origin,
            trust_code=trust_code,
            progress=lambda _: None,
            registration=replace(registration, sample=_sample(example, saved, chosen, keep_rows)),
        )
    return int(version["version"])


def _sample(
    example: Any, model: SavedModel | None, config: VersionConfig, keep_rows: bool
) -> TrainingSample | None:
    if example is None:
        return None
    if isinstance(example, str | os.PathLike):
        return for_config(sample_file(Path(example), keep_rows=keep_rows), config)
    return for_config(sample_example(example, model, keep_rows), config)


def point_alias(registry: Registry, name: str, alias: str, number: int, **options: Any) -> Data:
    """Move an alias to a version, and return the move, which is live or awaits approval.

    If the same move was asked for already, as by another run of a script, return that one.
    """
    try:
        return registry.set_alias(name, alias, number, **options)
    except Conflict as refusal:
        followed = False
        while True:
            moves = [move for move in registry.moves(name, alias) if move["kind"] == "move"]
            if not moves or moves[0]["version"] != number:
                raise
            if moves[0]["status"] in ("done", "awaiting"):
                return moves[0]
            if followed and moves[0]["error"]:
                cause = f"was not moved to version {number}: {moves[0]['error']}"
                raise Conflict(f"{name}@{alias} {cause}") from refusal
            if not (followed := moves[0]["status"] in ("evaluating", "pending")):
                raise
            time.sleep(0.2)


class PendingVersionPoller:
    """Polls a pending version, and decides how long to sleep between polls and when to give up.

    `report` is called with each line of a build's progress, and once with each reason why the
    version is still pending.
    """

    def __init__(
        self,
        registry: Registry,
        name: str,
        number: int,
        timeout: float | None,
        report: Callable[[str], object],
    ) -> None:
        self._read_version = partial(registry.version, name, number)
        self._read_log = partial(registry.logs, name, number)
        self._timeout = timeout
        self._report = report
        self._reported: set[str] = set()
        self._cursor = ""
        self._building = False
        self._started = self._worker_seen = time.monotonic()
        # The version, as the latest poll found it.
        self.version: Data = {}

    def poll(self) -> float:
        """Return the seconds until the next poll, or 0 if the version is ready.

        Raise BatchlineError if it has failed, or if the time is up.
        """
        self.version = self._read_version()
        # With a warning, there is no worker to write the log, or no Redis to hold it.
        if not self.version["warning"]:
            self._report_progress()
        return self._pause(self.version)

    def _report_progress(self) -> None:
        with suppress(NotFound, RetryLater):
            log = self._read_log(after=self._cursor)
            self._cursor = log["cursor"]
            for line in log["lines"]:
                if line["progress"]:
                    self._building = True
                    self._report(plain_text(line["text"]))

    def _pause(self, version: Data) -> float:
        ref, warning = f"{version['model']}@{version['version']}", version["warning"]
        if version["status"] == "failed":
            raise BatchlineError(f"{ref} failed: {version['error']}")
        if version["status"] != "pending":
            return 0
        now = time.monotonic()
        waited = now - self._started
        if not warning:
            self._worker_seen = now
        no_worker = now - self._worker_seen >= WORKER_WAIT_SECONDS
        timed_out = no_worker if self._timeout is None else waited >= self._timeout
        if timed_out:
            reason = warning or "a worker has yet to finish loading it"
            raise BatchlineError(f"{ref} is stored and still pending: {reason}")
        note = warning or ("a worker is loading it" if waited > 5 and not self._building else "")
        if note and note not in self._reported:
            self._reported.add(note)
            self._report(f"waiting for {ref}: {note}")
        return min(0.05 + waited / 50, 1)
