"""Checks a version against all of an alias's requirements, for moves, pages and the API alike."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, TypedDict

from django.utils import timezone

from batchline.core.names import check_name
from inference.models import Assessment, Job
from inference.quality.evaluation.datasets import find_dataset
from inference.quality.requirements import assessments
from inference.quality.requirements.pairing import PairedMetric
from inference.quality.requirements.verdicts import Standing, judge, why_unassessed
from registry.models import Dataset, Evaluation, ModelVersion
from registry.releases.aliases import ready_version
from registry.releases.requirements import baseline_number
from registry.versions.resolve import find_model

# A web process takes up a waiting job well within this time, unless it is busy with other jobs.
_IDLE = timedelta(seconds=15)


class VerdictData(TypedDict):
    """Where a version stands on one requirement."""

    id: int
    summary: str
    status: Standing
    reason: str | None


class DifferenceData(TypedDict):
    """One metric of both versions. `difference` is on the rows that both answered."""

    name: str
    baseline: float | None
    candidate: float | None
    difference: float | None
    interval: list[float] | None
    failed_rows: int
    problem: str | None


class AssessmentData(TypedDict):
    """Both versions' metrics on one data set. It is `complete` when nothing more will come."""

    dataset: str
    complete: bool
    problem: str | None
    # The error of the candidate's evaluation, which may quote the file.
    error: str | None
    rows: int | None
    metrics: list[DifferenceData]


class CheckData(TypedDict):
    """Whether a version meets an alias's requirements, and how it compares with the baseline."""

    model: str
    alias: str
    version: int
    baseline: int | None
    status: Standing
    # Why an evaluation cannot go on for now, such as the lack of a worker.
    warning: str | None
    requirements: list[VerdictData]
    datasets: list[AssessmentData]


class Asker(NamedTuple):
    """Who has the missing evaluations started. What failed before `since` is tried again."""

    name: str
    since: datetime | None = None


def request_check(
    model: str, alias: str, who: str, *, version: int, dataset: str = "", retry: bool = False
) -> CheckData:
    """Check a version for a user. With `retry`, evaluations that failed are run again."""
    row = find_model(model)
    asker = Asker(who, timezone.now() if retry else None)
    also = [find_dataset(row, dataset)] if dataset else []
    return check(ready_version(row, version), check_name(alias, "alias"), asker, also)


def shared_datasets(candidate: ModelVersion, alias: str) -> list[Dataset]:
    """Return the kept data sets on which both a version and an alias's have been evaluated."""
    kept = candidate.model.datasets.filter(kept=True)
    for number in (candidate.number, baseline_number(candidate.model, alias) or 0):
        done = Evaluation.Status.DONE
        kept = kept.filter(evaluations__version__number=number, evaluations__status=done)
    return list(kept.distinct())


def check(
    candidate: ModelVersion, alias: str, asker: Asker | None, also: Sequence[Dataset] = ()
) -> CheckData:
    """Return how a version stands so far, without waiting. With no `asker`, nothing is started.

    The versions are compared on the requirements' data sets, and `also` on others.
    """
    model = candidate.model
    number = baseline_number(model, alias)
    baseline = model.versions.filter(number=number or 0).first()
    requirements = list(model.requirements.filter(alias=alias).select_related("dataset"))
    datasets = [*(each.dataset for each in requirements), *also]
    rows = {
        each: assessments.assess(each, candidate, baseline, *asker)
        if asker
        else assessments.find(each, candidate, baseline)
        for each in dict.fromkeys(datasets)
    }
    verdicts: list[VerdictData] = []
    for each in requirements:
        status, reason = judge(each.terms, rows[each.dataset], candidate.number, number)
        summary = each.terms.in_words()
        verdicts.append(
            {"id": each.pk, "summary": summary, "status": status, "reason": reason or None}
        )
    found = {verdict["status"] for verdict in verdicts}
    return {
        "model": model.name,
        "alias": alias,
        "version": candidate.number,
        "baseline": number,
        "status": "failed" if "failed" in found else "waiting" if "waiting" in found else "met",
        "warning": _warning([row for row in rows.values() if row]),
        "requirements": verdicts,
        "datasets": [_describe(dataset, row) for dataset, row in rows.items()],
    }


def why_refused(found: CheckData) -> str:
    return "; ".join(
        dict.fromkeys(each["reason"] for each in found["requirements"] if each["reason"])
    )


def _warning(rows: list[Assessment]) -> str | None:
    sides = [each for row in rows for each in (row.candidate_evaluation, row.baseline_evaluation)]
    jobs = Job.objects.filter(uid__in=[each.uid for each in sides if each], status__in=Job.OPEN)
    if jobs.exists() and not Job.objects.filter(leased_until__gt=timezone.now() - _IDLE).exists():
        return "no web process runs it; start `batchline up`"
    return jobs.exclude(warning="").values_list("warning", flat=True).first()


def _describe(dataset: Dataset, row: Assessment | None) -> AssessmentData:
    pairing = assessments.pairing_of(row) if row else None
    problem = why_unassessed(row) if row else ""
    evaluation = row.candidate_evaluation if row else None
    return {
        "dataset": dataset.name,
        "complete": bool(row and (row.complete or row.error or problem)),
        "problem": problem or None,
        "error": (evaluation.error or None) if evaluation else None,
        "rows": pairing.rows if pairing else None,
        "metrics": [_difference(*each) for each in pairing.metrics.items()] if pairing else [],
    }


def _difference(name: str, metric: PairedMetric) -> DifferenceData:
    return {
        "name": name,
        "baseline": metric.baseline,
        "candidate": metric.candidate,
        "difference": metric.paired[1] - metric.paired[0] if metric.paired else None,
        "interval": list(metric.interval) if metric.interval else None,
        "failed_rows": metric.failed_rows,
        "problem": metric.problem or None,
    }
