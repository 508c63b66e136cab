"""Gives the CLI direct access to the drift and the references of the local home."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from batchline.client.interfaces import Data
from batchline.core.errors import Unavailable
from batchline.core.names import parse_ref
from batchline.store.connection import REDIS_ERRORS
from inference.quality.drift import reference, report, watch
from registry.models import ModelVersion
from registry.redis_client import shared_redis
from registry.versions.resolve import find_version


class LocalDrift:
    """Implements `DriftService` on this home. Anyone who can open the home may read any value."""

    def drift(
        self, ref: str, since: datetime | None, until: datetime | None, details: bool
    ) -> Data:
        found = report.measure(version := _find(ref), since, until, details)
        return {**found, "history": watch.history(version)} if details else {**found}

    def reference(self, ref: str) -> Data:
        return {**reference.describe_reference(_find(ref))}

    def upload(self, ref: str, file: Path, options: Mapping[str, Any]) -> Data:
        version = _find(ref)
        try:
            shared_redis().ping()
        except REDIS_ERRORS:
            raise Unavailable("Redis cannot be reached; start `batchline up`") from None
        with file.open("rb") as opened:
            reference.set_reference(version, [(file.name, opened)], options, "cli")
        return {**reference.describe_reference(version)}

    def ignore(self, ref: str, columns: Sequence[str]) -> Data:
        report.ignore_columns(_find(ref), columns)
        return self.reference(ref)

    def remove(self, ref: str) -> None:
        reference.remove_reference(_find(ref))


def _find(ref: str) -> ModelVersion:
    return find_version(parse_ref(ref))
