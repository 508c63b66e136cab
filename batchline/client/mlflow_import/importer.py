"""Imports MLflow's registered models, or catches up with them.

Each step can be repeated, so a run that was interrupted is simply run again. A version is
registered under an idempotency key, and what was imported of it is then kept in an *import record*.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchline.client.interfaces import Data, Registry
from batchline.client.mlflow_import import conversion
from batchline.client.mlflow_import.conversion import NAME_TAG, Fields
from batchline.client.mlflow_import.merging import merge
from batchline.client.mlflow_import.tracking import TrackingServer, connect
from batchline.client.registering import PendingVersionPoller, point_alias
from batchline.codecs.files.source_files import SourceLimits, gather, link
from batchline.core.config.version_config import VersionConfig, parse_config
from batchline.core.errors import BatchlineError, Conflict, NotFound, RetryLater, Unauthenticated
from batchline.core.metadata import MAX_CHOSEN_NUMBER, Registration
from batchline.core.names import FIRST_READY, LIVE, check_name

logger = logging.getLogger(__name__)

_MODEL_KEY = "mlflow"
_REASON = "Imported from MLflow."


@dataclass
class _ImportOptions:
    config: VersionConfig
    trust_code: bool
    allow_breaking: bool
    overwrite: bool
    timeout: float | None


def import_mlflow(
    registry: Registry,
    url: str,
    names: Sequence[str] = (),
    *,
    rename: Mapping[str, str] | None = None,
    config: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    allow_breaking: bool = False,
    overwrite: bool = False,
    timeout: float | None = None,
    progress: Callable[[Data], object] = logger.info,
) -> list[Data]:
    """Import the registered models `names`, or all, from a tracking server. Return what happened.

    Each event has a `subject`, a `message`, and an `outcome`: imported, updated, kept, note or
    failed. `progress` gets each as it happens. A model or a version that fails stops no other.
    """
    options = _ImportOptions(
        parse_config(dict(config or {})), trust_code, allow_breaking, overwrite, timeout
    )
    earlier = {model["tags"][NAME_TAG]: model["name"] for model in registry.models([NAME_TAG])}
    targets = earlier | {old: check_name(new, "model") for old, new in (rename or {}).items()}
    events: list[Data] = []

    def report(subject: str, outcome: str, message: str) -> None:
        events.append({"subject": subject, "outcome": outcome, "message": message})
        progress(events[-1])

    with connect(url) as server:
        known = server.model_names()
        chosen = list(dict.fromkeys([names] if isinstance(names, str) else names))
        if unknown := [name for name in (*chosen, *(rename or ())) if name not in known]:
            raise NotFound(f"MLflow at {server.url} has no registered model {unknown[0]!r}")
        wanted = {n: targets.get(n) or conversion.plain_name(n, "model") for n in chosen or known}
        # Of two models that would get one name, the one that already has it keeps it.
        for theirs, ours in sorted(wanted.items(), key=lambda pair: pair[0] != pair[1]):
            model = _ModelImport(server, registry, ours, options, report)
            with model.failing_alone(ours):
                model.run(theirs)
    return events


class _ModelImport:
    """Imports one registered model as the model `name`."""

    def __init__(
        self,
        server: TrackingServer,
        registry: Registry,
        name: str,
        options: _ImportOptions,
        report: Callable[[str, str, str], None],
    ) -> None:
        self._server, self._registry, self._name = server, registry, name
        self._options, self._report = options, report
        self._records: dict[str, Data] = {}
        # The number that each of MLflow's versions has here.
        self._numbers: dict[int, int] = {}
        # The versions that this run has registered.
        self._sent: set[int] = set()

    def run(self, their_name: str) -> None:
        model, versions = self._server.model(their_name), self._server.versions(their_name)
        self._claim(model)
        with self.failing_alone(self._name):
            notes: list[str] = []
            fields = conversion.model_fields(model, notes.append)
            edit = partial(self._registry.edit_model, self._name)
            self._update(
                _MODEL_KEY, self._name, fields, self._registry.model(self._name), edit, notes
            )
        here = self._versions_here()
        for version in versions:
            with self.failing_alone(f"{self._name}, MLflow's version {version.version}"):
                self._import_version(version, here)
        self._wait()
        self._move_aliases(model, versions)

    @contextmanager
    def failing_alone(self, subject: str) -> Iterator[None]:
        """Report an error and go on, unless batchline's own server is away or refuses the key."""
        try:
            yield
        except (RetryLater, Unauthenticated):
            raise
        except BatchlineError as error:
            self._report(subject, "failed", str(error))

    def _claim(self, model: Any) -> None:
        """Create the model, or check that it was not imported from another of MLflow's."""
        with suppress(Conflict):
            self._registry.create_model(self._name)
        self._records = self._registry.import_records(self._name)
        if record := self._records.get(_MODEL_KEY):
            if record["created"] != model.creation_timestamp:
                raise Conflict(
                    f"it was imported from another model, {record['name']!r} at {record['url']}; "
                    f"give {model.name!r} a name of its own with --rename '{model.name}=NAME'"
                )
            return
        origin = {"name": model.name, "created": model.creation_timestamp, "url": self._server.url}
        self._remember(_MODEL_KEY, **origin)
        self._report(self._name, "imported", f"MLflow's model {model.name!r}")

    def _import_version(self, version: Any, here: Mapping[int, Data]) -> None:
        key = f"mlflow-{version.version}-{version.creation_timestamp}"
        number = self._records.get(key, {}).get("number")
        row = here.get(number or 0)
        if number and row is None:
            # It was deleted here, and stays so.
            return
        if row is None or row["status"] == "failed":
            row = self._register(version, key)
        self._numbers[int(version.version)] = number = row["version"]
        notes: list[str] = []
        fields = conversion.version_fields(version, notes.append)
        try:
            fields |= conversion.run_fields(*self._server.metrics_and_params(version), notes.append)
        except NotFound:
            notes.append("MLflow no longer has its run, with the metrics and params")
            last = self._records[key].get("fields", {})
            fields |= {k: v for k, v in last.items() if k.startswith(("metrics.", "params."))}
        in_place: dict[str, Any] = {"config": {}, "new_version": False, "trust_code": False}
        edit = partial(self._registry.edit_version, self._name, number, **in_place)
        self._update(key, f"{self._name}@{number}", fields, row, edit, notes)

    def _register(self, version: Any, key: str) -> Data:
        if version.status != "READY":
            raise Conflict(f"its status in MLflow is {version.status}")
        theirs = int(version.version)
        with TemporaryDirectory(prefix="mlflow-") as scratch:
            files = gather([self._server.download(version, Path(scratch, "got"))], SourceLimits())
            row = self._registry.add_version(
                self._name,
                link(files, Path(scratch, "files")),
                self._options.config,
                origin=f"MLflow's models:/{version.name}/{theirs}",
                trust_code=self._options.trust_code,
                progress=lambda _: None,
                registration=Registration(
                    idempotency_key=key, number=theirs if theirs <= MAX_CHOSEN_NUMBER else None
                ),
            )
        self._remember(key, number=row["version"])
        taken = "" if row["version"] == theirs else ", whose number was taken"
        ref = f"{self._name}@{row['version']}"
        self._report(ref, "imported", f"MLflow's version {theirs}{taken}")
        self._sent.add(row["version"])
        return row

    def _update(
        self,
        key: str,
        subject: str,
        theirs: Fields,
        row: Data,
        edit: Callable[..., object],
        notes: Sequence[str],
    ) -> None:
        """Carry the changes of a model's or a version's metadata over to its `row`."""
        last, ours = self._records[key].get("fields"), conversion.flatten(row)
        changes, conflicts, imported = merge(last or {}, theirs, ours, self._options.overwrite)
        if changes:
            edit(**conversion.as_edit(changes))
        self._remember(key, fields=imported)
        if changes and last is not None:
            self._report(subject, "updated", ", ".join(changes))
        for note in notes if changes else ():
            self._report(subject, "note", note)
        for field in conflicts:
            values = f"{ours.get(field)!r:.80} here and {theirs.get(field)!r:.80} in MLflow"
            self._report(subject, "kept", f"{field} is {values}; --overwrite takes MLflow's")

    def _wait(self) -> None:
        """Wait until a worker has tried each imported version, and report those that fail."""
        statuses = {number: row["status"] for number, row in self._versions_here().items()}
        for number in self._numbers.values():
            if statuses.get(number) == "ready" and number not in self._sent:
                continue
            ref = f"{self._name}@{number}"
            note = partial(self._report, ref, "note")
            timeout = self._options.timeout
            poller = PendingVersionPoller(self._registry, self._name, number, timeout, note)
            with self.failing_alone(ref):
                while pause := poller.poll():
                    time.sleep(pause)
                for text in poller.version["notes"]:
                    note(text)
            if poller.version.get("status") == "pending" and poller.version["warning"]:
                # There is no worker, and the other versions would wait for one as long.
                self._options.timeout = 0

    def _move_aliases(self, model: Any, versions: Sequence[Any]) -> None:
        wanted = conversion.aliases(model, versions, partial(self._report, self._name, "note"))
        statuses = {number: row["status"] for number, row in self._versions_here().items()}
        ready = {old: new for old, new in self._numbers.items() if statuses.get(new) == "ready"}
        if LIVE in wanted:
            # No `live` is better than one that MLflow does not serve.
            self._replace_first_live(ready.get(wanted[LIVE]))
        elif ready and "pending" not in statuses.values():
            self._replace_first_live(ready[max(ready)])
        theirs = {alias: ready[number] for alias, number in wanted.items() if number in ready}
        for alias in sorted(wanted.keys() - theirs.keys()):
            message = f"MLflow's version {wanted[alias]}, at which it points, is not ready here"
            self._report(f"{self._name}@{alias}", "kept", message)
        left_alone = {LIVE, *wanted} - theirs.keys()
        last = self._records[_MODEL_KEY].get("aliases", {})
        compared = {alias: number for alias, number in last.items() if alias not in left_alone}
        ours = self._registry.model(self._name)["aliases"]
        changes, conflicts, _ = merge(compared, theirs, ours, self._options.overwrite)
        for alias in conflicts:
            values = f"{_at(ours.get(alias))} here and {_at(theirs.get(alias))} in MLflow"
            message = f"it is {values}; --overwrite takes MLflow's"
            self._report(f"{self._name}@{alias}", "kept", message)
        for alias in sorted(compared.keys() | theirs.keys()):
            if alias in changes:
                with self.failing_alone(f"{self._name}@{alias}"):
                    self._move(alias, changes[alias], ours.get(alias), self._options.allow_breaking)
            elif alias not in conflicts:
                self._remember_alias(alias, theirs.get(alias))

    def _replace_first_live(self, number: int | None) -> None:
        """Move `live`, if it is on an imported version only because that one was ready first."""
        if LIVE in self._records[_MODEL_KEY].get("aliases", {}):
            return
        done = self._registry.moves(self._name, LIVE, "done")
        moves = [move for move in done if move["kind"] not in ("require", "unrequire")]
        if [move["reason"] for move in moves] != [FIRST_READY]:
            return
        if (now := moves[0]["version"]) == number:
            self._remember_alias(LIVE, number)
        elif now in self._numbers.values():
            self._move(LIVE, number, now, allow_breaking=True)

    def _move(self, alias: str, number: int | None, now: int | None, allow_breaking: bool) -> None:
        """Move an alias from the version `now`, or remove it if `number` is None."""
        subject = f"{self._name}@{alias}"
        for kind in ("canary", "shadow") if now and not self._options.overwrite else ():
            with suppress(NotFound):
                self._registry.challenger(self._name, alias, kind)
                message = f"it is {_at(number)} in MLflow, and following that would end its {kind}"
                return self._report(subject, "kept", message)
        if number is None:
            self._registry.remove_alias(self._name, alias, _REASON)
        else:
            options = {"allow_breaking": allow_breaking, "expected_version": now or 0}
            move = point_alias(self._registry, self._name, alias, number, reason=_REASON, **options)
            if move["status"] == "awaiting":
                return self._report(subject, "kept", f"its move {move['id']} awaits approval")
        self._remember_alias(alias, number)
        return self._report(subject, "updated", f"it is now {_at(number)}")

    def _remember_alias(self, alias: str, number: int | None) -> None:
        aliases = self._records[_MODEL_KEY].get("aliases", {}) | {alias: number}
        self._remember(_MODEL_KEY, aliases={name: n for name, n in aliases.items() if n})

    def _versions_here(self) -> dict[int, Data]:
        return {row["version"]: row for row in self._registry.versions(self._name)}

    def _remember(self, key: str, **fields: Any) -> None:
        record = self._records.get(key, {}) | fields
        if record != self._records.get(key):
            self._registry.set_import_record(self._name, key, record)
            self._records[key] = record


def _at(number: int | None) -> str:
    return f"at version {number}" if number else "absent"
