"""Evaluates versions and keeps data sets, through a server's management API."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol
from urllib.parse import quote

import msgspec

from batchline.client.example.tables import library_of
from batchline.client.inputs import as_names
from batchline.client.interfaces import Data
from batchline.client.management import RemoteRegistry
from batchline.client.versions import number_of
from batchline.codecs.files.folders import as_one_file
from batchline.core.errors import BadRequest, BatchlineError, encodable, error_from_code
from batchline.core.names import NAME_PATTERN, check_name

logger = logging.getLogger(__name__)


class EvaluationService(Protocol):
    """A home's or a server's evaluations and data sets. `options` are the API's fields."""

    def start(self, ref: str, file: Path | None, options: Mapping[str, Any]) -> Data:
        """Start to evaluate a version on a file or a folder, or on the option `dataset`."""

    def evaluation(self, name: str, evaluation_id: str) -> Data:
        """Return an evaluation of a model, with its progress or its metrics."""

    def evaluations(self, name: str, version: int | None = None, dataset: str = "") -> list[Data]:
        """List a model's evaluations, newest first."""

    def delete_evaluation(self, name: str, evaluation_id: str) -> None:
        """Stop an evaluation, and delete it with the metrics that it stored."""

    def keep(self, model: str, file: Path, options: Mapping[str, Any], name: str = "") -> Data:
        """Keep a labelled file with a model, and return the data set."""

    def datasets(self, name: str) -> list[Data]:
        """List the data sets that are kept with a model."""

    def delete_dataset(self, name: str, dataset: str) -> None:
        """Delete a data set's rows. Its evaluations and their metrics stay."""


class RemoteEvaluations(EvaluationService):
    """Evaluates on a server, with the permissions of one API key."""

    def __init__(self, registry: RemoteRegistry) -> None:
        self._registry, self._call = registry, registry.connection.call

    def start(self, ref: str, file: Path | None, options: Mapping[str, Any]) -> Data:
        name, number = number_of(self._registry, ref)
        return self._post(name, "evaluations", file, {**options, "version": number})

    def evaluation(self, name: str, evaluation_id: str) -> Data:
        return dict(self._call("GET", _route(name, "evaluations", evaluation_id)))

    def evaluations(self, name: str, version: int | None = None, dataset: str = "") -> list[Data]:
        return self._registry._all(_route(name, "evaluations"), version=version, dataset=dataset)

    def delete_evaluation(self, name: str, evaluation_id: str) -> None:
        self._call("DELETE", _route(name, "evaluations", evaluation_id))

    def keep(self, model: str, file: Path, options: Mapping[str, Any], name: str = "") -> Data:
        return self._post(model, "datasets", file, {**options, "name": name})

    def datasets(self, name: str) -> list[Data]:
        return self._registry._all(_route(name, "datasets"))

    def delete_dataset(self, name: str, dataset: str) -> None:
        self._call("DELETE", _route(name, "datasets", check_name(dataset, "data set")))

    def _post(self, name: str, route: str, file: Path | None, options: Mapping[str, Any]) -> Data:
        # Learn that the key or the model is wrong before sending the file, not after.
        self._registry.model(name)
        parts: list[tuple[str, Any]] = [
            (key, (None, encodable(text)))
            for key, value in as_fields(options).items()
            for text in (value if isinstance(value, list) else [value])
        ]
        with ExitStack() as cleanup:
            if file:
                one = cleanup.enter_context(as_one_file(file))
                parts.append(("file", (encodable(one.name), cleanup.enter_context(one.open("rb")))))
            return dict(self._call("POST", _route(name, route), no_timeout=True, files=parts))


def evaluate(
    registry: RemoteRegistry,
    /,
    ref: str,
    data: Any,
    *,
    label: str | None = None,
    by: str | None = None,
    save_as: str | None = None,
    progress: Callable[[Data], object] | None = None,
    **options: Any,
) -> Data:
    """Run labelled rows on a version, and return the evaluation with its `metrics`.

    `data` is a file, a folder, a DataFrame or the name of a kept data set. `by` splits the metrics
    by a column, and `save_as` keeps the rows by that name. `options` are the API's other fields.
    `progress` is called with the evaluation after each poll. An interrupt deletes it.
    """
    options |= {"label": label, "by": by, "save_as": save_as}
    return run(RemoteEvaluations(registry), ref, data, options, progress)


def evaluation(registry: RemoteRegistry, name: str, evaluation_id: str) -> Data:
    """Return an evaluation of a model, with its progress or its metrics."""
    return RemoteEvaluations(registry).evaluation(name, evaluation_id)


def evaluations(
    registry: RemoteRegistry, name: str, version: int | None = None, dataset: str = ""
) -> list[Data]:
    """List a model's evaluations, newest first: all, or those of one version or data set."""
    return RemoteEvaluations(registry).evaluations(name, version, dataset)


def delete_evaluation(registry: RemoteRegistry, name: str, evaluation_id: str) -> None:
    """Stop an evaluation, and delete it with the metrics that it stored."""
    RemoteEvaluations(registry).delete_evaluation(name, evaluation_id)


def keep_dataset(
    registry: RemoteRegistry,
    /,
    model: str,
    data: Any,
    *,
    label: str,
    name: str = "",
    **options: Any,
) -> Data:
    """Keep a labelled file, folder or DataFrame with a model, and return the data set."""
    with as_file(data) as file:
        return RemoteEvaluations(registry).keep(model, file, options | {"label": label}, name)


def datasets(registry: RemoteRegistry, name: str) -> list[Data]:
    """List the data sets that are kept with a model."""
    return RemoteEvaluations(registry).datasets(name)


def delete_dataset(registry: RemoteRegistry, name: str, dataset: str) -> None:
    """Delete a data set's rows. Its evaluations and their metrics stay."""
    RemoteEvaluations(registry).delete_dataset(name, dataset)


def run(
    service: EvaluationService,
    ref: str,
    data: Any,
    options: Mapping[str, Any],
    progress: Callable[[Data], object] | None = None,
) -> Data:
    """Start an evaluation, and return it when it is done. If it fails, raise its error."""
    if names_dataset(data):
        found = service.start(ref, None, {**options, "dataset": data})
    else:
        with as_file(data) as file:
            found = service.start(ref, file, options)
    started, warning = time.monotonic(), None
    try:
        while found["status"] == "running":
            time.sleep(min(0.1 + (time.monotonic() - started) / 50, 1))
            found = service.evaluation(found["model"], found["id"])
            if progress:
                progress(found)
            elif found["warning"] not in (None, warning):
                logger.warning("the evaluation waits: %s", warning := found["warning"])
    except KeyboardInterrupt:
        with suppress(BatchlineError):
            service.delete_evaluation(found["model"], found["id"])
        raise
    if error := found["error"]:
        raise error_from_code(error["code"], error["message"], found["file"])
    return found


def names_dataset(data: object) -> bool:
    """Return whether `data` is no file, and may be the name of a kept data set."""
    is_name = isinstance(data, str) and re.fullmatch(NAME_PATTERN, data)
    return bool(is_name) and not Path(str(data)).exists()


def as_fields(options: Mapping[str, Any]) -> dict[str, str | list[str]]:
    """Return the options that are set, as the texts of a form."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if value is None:
            continue
        if name in ("columns", "classes"):
            fields[name] = list(as_names(value))
        elif name == "parameters" and not isinstance(value, str):
            fields[name] = msgspec.json.encode(value).decode()
        else:
            fields[name] = str(value)
    return {name: value for name, value in fields.items() if value}


@contextmanager
def as_file(data: Any) -> Iterator[Path]:
    if isinstance(data, str | os.PathLike):
        if not Path(data).exists():
            raise BadRequest(f"no file {str(data)[:200]!r}")
        yield Path(data)
        return
    if library_of(data) not in ("pandas", "polars") or not hasattr(data, "columns"):
        raise BadRequest(f"expected a file or a DataFrame, got {type(data).__name__}", "data")
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "data.parquet")
        if library_of(data) == "pandas":
            data.rename(columns=str).to_parquet(file, index=False)
        else:
            data.write_parquet(file)
        yield file


def _route(name: str, *parts: str) -> str:
    quoted = (quote(part, safe="", errors="replace") for part in parts)
    return "/".join(("models", check_name(name, "model"), *quoted))
