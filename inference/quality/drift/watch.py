"""Reads what the monitor has found of each version, and changes what it watches."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypedDict

from django.db.models import Q, QuerySet
from django.utils import timezone
from prometheus_client.core import GaugeMetricFamily, Metric

from batchline.core.data.checks import listed
from inference.models import DriftScore, DriftWatch, LogFile
from registry.models import Alias, ModelVersion
from registry.queries.describe import Time

KEPT = timedelta(days=30)


class DriftPoint(TypedDict):
    """The highest score at the last check in one hour, and whether any column had drifted."""

    time: Time
    score: float
    drifted: bool


def find_watch(version: ModelVersion) -> DriftWatch:
    """Return the version's watch, without its report, or else a new one that is not saved."""
    found = DriftWatch.objects.defer("report").filter(version=version).first()
    return found or DriftWatch(version=version)


def start_again(version: ModelVersion, **fields: Any) -> None:
    """Forget the last check and discard any that is under way, so that another follows at once."""
    fields |= {"due_at": timezone.now(), "report": None, "summary": None}
    fields |= {"checked_at": None, "drifted": [], "announced_at": None}
    DriftWatch.objects.update_or_create(version=version, defaults=fields)


def history(version: ModelVersion, column: str = "") -> list[DriftPoint]:
    """Return the hourly scores of a version, or of one of its columns, oldest first."""
    rows = DriftScore.objects.filter(version=version).order_by("hour")
    points: Sequence[tuple[Any, ...]]
    if column:
        by_hour = rows.values_list("hour", "columns")
        points = [(hour, *scores[column]) for hour, scores in by_hour if column in scores]
    else:
        points = list(rows.values_list("hour", "score", "drifted"))
    return [{"time": at.isoformat(), "score": score, "drifted": on} for at, score, on in points]


def drifting() -> Iterator[tuple[str, str]]:
    """Yield the model of each version that has drifted, with a sentence that says in what.

    A version that has no alias and has logged nothing for a day is out of use, and is left out.
    """
    recent = LogFile.objects.filter(last_time__gte=timezone.now() - timedelta(days=1))
    in_use = Q(pk__in=recent.values("version")) | Q(pk__in=Alias.objects.values("version"))
    drifted = DriftWatch.objects.filter(in_use, summary__drifted=True)
    for model, number, summary in _summaries(drifted):
        yield model, f"version {number} has drifted in {listed(summary['drifted_columns'])}"


def gauges(may_see: Callable[[str], bool]) -> Iterator[Metric]:
    """Yield the last checks' scores for Prometheus."""
    labels = ["model", "version"]
    rows = GaugeMetricFamily("batchline_drift_rows", "Logged rows compared.", labels=labels)
    count = GaugeMetricFamily("batchline_drift_columns", "Columns that drifted.", labels=labels)
    scores = GaugeMetricFamily(
        "batchline_drift_score", "How far a column has moved.", labels=[*labels, "column"]
    )
    for model, number, summary in _summaries(DriftWatch.objects.all()):
        if may_see(model):
            rows.add_metric([model, str(number)], summary["rows"])
            count.add_metric([model, str(number)], len(summary["drifted_columns"]))
            for name, (score, _) in summary["scores"].items():
                scores.add_metric([model, str(number), name], score)
    yield from (rows, count, scores)


def _summaries(watches: QuerySet[DriftWatch]) -> list[tuple[str, int, Any]]:
    checked = watches.filter(checked_at__isnull=False).order_by("version")
    return list(checked.values_list("version__model__name", "version__number", "summary"))
