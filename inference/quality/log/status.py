"""Says what each version of a model logs, how much it keeps, and how much it has dropped."""

from collections import Counter
from contextlib import suppress
from typing import TypedDict

from django.db.models import Max, Min, Sum

from batchline.store.connection import REDIS_ERRORS
from batchline.store.telemetry.counters import read_counts
from inference.observability.traffic import time_text
from inference.quality.log.buffer import DROPPED
from registry.models import RegisteredModel
from registry.queries.describe import Time
from registry.redis_client import shared_redis


class VersionLogStatus(TypedDict):
    """One version's prediction log. `percent` is 0 if it logs no more. `size` is in bytes."""

    version: int
    percent: float
    keep_days: float | None
    exclude: list[str]
    rows: int
    size: int
    first_time: Time | None
    last_time: Time | None
    dropped: int


class LogStatus(TypedDict):
    """The versions of a model that log or have logged, newest first."""

    versions: list[VersionLogStatus]


def status(model: RegisteredModel) -> LogStatus:
    versions = model.versions.annotate(
        rows=Sum("log_files__rows", default=0),
        size=Sum("log_files__size", default=0),
        first=Min("log_files__first_time"),
        last=Max("log_files__last_time"),
    )
    found: list[VersionLogStatus] = []
    for version in versions.defer("findings_json", "chosen_json").order_by("-number"):
        log, name, counts = version.config.log, str(version), Counter[str]()
        if not (log or version.rows):
            continue
        with suppress(*REDIS_ERRORS):
            counts = read_counts(shared_redis(), name).get(name, counts)
        found.append(
            {
                "version": version.number,
                "percent": log.percent if log else 0,
                "keep_days": log.keep_days if log else None,
                "exclude": list(log.exclude) if log else [],
                "rows": version.rows,
                "size": version.size,
                "first_time": version.first and time_text(version.first.timestamp()),
                "last_time": version.last and time_text(version.last.timestamp()),
                "dropped": counts[DROPPED],
            }
        )
    return {"versions": found}
