"""Checks the drift of each version that logs, records its scores, and announces changes."""

import json
import logging
import time
import zlib
from datetime import timedelta
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from batchline.core.errors import BatchlineError, Conflict
from inference.models import DriftScore, DriftWatch, LogFile
from inference.models.drift import DRIFT_FORMAT
from inference.quality.drift import watch
from inference.quality.drift.report import DriftReport, measure
from inference.quality.log.reader import files_between
from registry.deliveries.webhooks import announce
from registry.models import ModelVersion
from registry.models.fields import storable

logger = logging.getLogger(__name__)

_PAUSE = timedelta(seconds=30)
# After a check comes a pause this many times as long, so that a large log costs 1% of a core.
_REST = 100
# A check whose process died is made again after this long.
_LEASE = timedelta(minutes=10)
# No announcement follows another sooner than this.
_QUIET = timedelta(hours=1)
# The most columns of one version that have a series in Prometheus, and a history.
MAX_SERIES = 50


def check_next() -> None:
    """Check the version whose check is the most overdue, if any is due."""
    now = timezone.now()
    logs = Q(pk__in=LogFile.objects.values("version"))
    new = ModelVersion.objects.filter(logs).exclude(pk__in=DriftWatch.objects.values("pk"))
    for version in new.only("pk")[:100]:
        DriftWatch.objects.get_or_create(version=version, defaults={"due_at": now})
    # A version whose log has gone gets one more check, which forgets its values.
    due = DriftWatch.objects.filter(logs | Q(checked_at__isnull=False), due_at__lte=now)
    if first := due.order_by("due_at").values_list("pk", "due_at").first():
        mine = DriftWatch.objects.filter(pk=first[0], due_at=now + _LEASE)
        if DriftWatch.objects.filter(pk=first[0], due_at=first[1]).update(due_at=now + _LEASE):
            _check(mine)


def prune() -> None:
    """Delete the scores that are too old to show."""
    DriftScore.objects.filter(hour__lt=timezone.now() - watch.KEPT).delete()


def last_report(version: ModelVersion) -> DriftReport | None:
    """Return the report of the version's last check, with its private distributions."""
    checks = DriftWatch.objects.filter(version=version, format=DRIFT_FORMAT)
    data = checks.values_list("report", flat=True).first()
    return json.loads(zlib.decompress(data)) if data else None


def _check(mine: QuerySet[DriftWatch]) -> None:
    """Measure and record a version's drift. `mine` finds its watch until another check is due."""
    began, report = time.monotonic(), None
    if not (version := ModelVersion.objects.filter(pk__in=mine.values("pk")).first()):
        return
    try:
        report = measure(version, details=True)
    except Conflict:
        # It has no reference.
        pass
    except BatchlineError as error:
        logger.warning("cannot check the drift of %s: %s", version, error)
        mine.update(due_at=timezone.now() + _PAUSE)
        return
    pause = max(_PAUSE, timedelta(seconds=_REST * (time.monotonic() - began)))
    with transaction.atomic():
        if state := mine.select_for_update().first():
            state.due_at = timezone.now() + pause
            # As the rows of a version that serves no more leave its period, its verdict may change.
            since = state.checked_at and state.checked_at - 2 * _QUIET
            is_serving = files_between(version, since, None).exists()
            state.checked_at = state.report = state.summary = None
            if report and report["rows"]:
                _record(state, report)
                if is_serving and report["status"] != "too_few_rows":
                    _announce(state, report)
            state.save()


def _record(state: DriftWatch, report: DriftReport) -> None:
    now, columns = timezone.now(), report["columns"]
    drifted = [column["name"] for column in columns if column["drifted"]]
    # Always the same columns, so that no series comes and goes.
    inputs, outputs = ([c for c in columns if c["side"] == side] for side in ("input", "output"))
    followed = [*outputs[: MAX_SERIES // 2], *inputs, *outputs[MAX_SERIES // 2 :]][:MAX_SERIES]
    scores = {
        storable(c["name"]): (c["score"], c["drifted"]) for c in followed if c["score"] is not None
    }
    state.checked_at, state.report = now, zlib.compress(msgspec.json.encode(report))
    state.summary = {
        "rows": report["rows"],
        "drifted": report["drifted"],
        "drifted_columns": [*map(storable, drifted)],
        "scores": scores,
    }
    if report["status"] == "too_few_rows":
        return
    state.drifted = state.summary["drifted_columns"]
    DriftScore.objects.update_or_create(
        version_id=state.pk,
        hour=now.replace(minute=0, second=0, microsecond=0),
        defaults={"score": report["score"] or 0, "drifted": report["drifted"], "columns": scores},
    )


def _announce(state: DriftWatch, report: DriftReport) -> None:
    now, drifted = timezone.now(), report["drifted"]
    is_news = set(state.drifted).difference(state.announced) or (state.announced and not drifted)
    if is_news and not (state.announced_at and now < state.announced_at + _QUIET):
        state.announced = sorted({*state.announced, *state.drifted}) if drifted else []
        state.announced_at = now
        event = "drift.detected" if drifted else "drift.resolved"
        announce(report["model"], event, _message(report), f"{report['model']}@{report['version']}")


def _message(report: DriftReport) -> dict[str, Any]:
    """Return a report with only the columns that have drifted, and with none of their values."""
    columns = [
        {key: value for key, value in column.items() if key != "distribution"}
        for column in report["columns"]
        if column["drifted"]
    ]
    return {**report, "columns": columns}
