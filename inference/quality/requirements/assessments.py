"""Starts and finds assessments: two versions' evaluations on one data set, paired row by row."""

import logging
import secrets
import subprocess
import sys
from datetime import datetime

import msgspec
from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from batchline.core.errors import BatchlineError, RetryLater
from inference.models import Assessment
from inference.quality.evaluation.lifecycle import find_or_evaluate, read_answers
from inference.quality.requirements.pairing import Pairing, add_intervals, pair
from registry.models import Dataset, Evaluation, ModelVersion, RegisteredModel
from registry.models.fields import storable
from registry.versions.pipelines import plan_of

logger = logging.getLogger(__name__)

_MAX_CRASHES = 3
_AT_ONCE = 4


def find(
    dataset: Dataset, candidate: ModelVersion, baseline: ModelVersion | None
) -> Assessment | None:
    """Return the stored assessment, unless a pipeline's steps have moved since."""
    rows = Assessment.objects.select_related("candidate_evaluation", "baseline_evaluation")
    row = rows.filter(dataset=dataset, candidate=candidate, baseline=baseline).first()
    if row is None:
        return None
    for version, evaluation in (
        (candidate, row.candidate_evaluation),
        (baseline, row.baseline_evaluation),
    ):
        steps = evaluation and evaluation.steps
        if version and steps and steps != plan_of(version.snapshot()).steps:
            return None
    return row


def assess(
    dataset: Dataset,
    candidate: ModelVersion,
    baseline: ModelVersion | None,
    who: str,
    since: datetime | None = None,
) -> Assessment:
    """Return the assessment of a candidate, and start whatever evaluation it lacks.

    What went wrong before `since` is tried again, once. So a loop may call this.
    """

    def is_current(row: Assessment) -> bool:
        return since is None or row.asked_at >= since

    if (row := find(dataset, candidate, baseline)) and is_current(row):
        return row
    with transaction.atomic():
        RegisteredModel.lock(dataset.model_id)
        if (row := find(dataset, candidate, baseline)) and is_current(row):
            return row
        new, error = _evaluate(candidate, dataset, who)
        old = _evaluate(baseline, dataset, who)[0] if baseline and new else None
        if (
            not row
            or row.error
            or (row.candidate_evaluation, row.baseline_evaluation) != (new, old)
        ):
            sides = {"dataset": dataset, "candidate": candidate, "baseline": baseline}
            Assessment.objects.filter(**sides).delete()
            row = Assessment(
                **sides, candidate_evaluation=new, baseline_evaluation=old, error=error
            )
        # Machines' clocks differ.
        row.asked_at = max(filter(None, (since, timezone.now())))
        row.save(update_fields=["asked_at"] if row.pk else None)
        return row


def pairing_of(row: Assessment) -> Pairing | None:
    return msgspec.json.decode(row.pairing_json, type=Pairing) if row.pairing_json else None


def compute(pk: int) -> None:
    """Store an assessment's metrics, and then its intervals, for which no move waits."""
    rows = _due().filter(pk=pk)
    row = rows.first()
    if row is None or row.candidate_evaluation is None:
        return
    old = row.baseline_evaluation
    candidate = read_answers(row.candidate_evaluation)
    baseline = read_answers(old) if old and old.status == Evaluation.Status.DONE else None
    pairing = pair(candidate, baseline)
    rows.update(pairing_json=msgspec.json.encode(pairing).decode())
    if baseline and old != row.candidate_evaluation:
        add_intervals(pairing, candidate, baseline)
    rows.update(pairing_json=msgspec.json.encode(pairing).decode(), complete=True)


class Assessors:
    """The child processes of one web process, each of which computes one assessment."""

    def __init__(self) -> None:
        self._owner = secrets.token_hex(8)
        self._children: dict[Assessment, subprocess.Popen[bytes]] = {}

    def tend(self) -> None:
        """Renew the leases of running children, reap the others, and start those that are due."""
        for row, child in list(self._children.items()):
            if child.poll() is None:
                row.take_lease(self._owner)
                continue
            child.communicate()
            del self._children[row]
            if child.returncode:
                logger.warning("an assessment's process died with the status %s", child.returncode)
                rows = Assessment.objects.filter(pk=row.pk)
                rows.update(crashes=F("crashes") + 1)
                error = "the answers could not be compared; see the server's log"
                rows.filter(crashes__gte=_MAX_CRASHES).update(error=error)
        waiting = _due().filter(leased_until__lte=timezone.now()).order_by("pk")
        for row in waiting[: _AT_ONCE - len(self._children)]:
            if row not in self._children and row.take_lease(self._owner):
                command = [sys.executable, "-P", "-m", __package__, str(row.pk)]
                self._children[row] = subprocess.Popen(command, stdin=subprocess.PIPE)


def _due() -> QuerySet[Assessment]:
    """Return the incomplete assessments whose evaluations have ended, the candidate's well."""
    rows = Assessment.objects.filter(complete=False, error="")
    rows = rows.filter(candidate_evaluation__status=Evaluation.Status.DONE)
    return rows.exclude(baseline_evaluation__status=Evaluation.Status.RUNNING)


def _evaluate(version: ModelVersion, dataset: Dataset, who: str) -> tuple[Evaluation | None, str]:
    """Return the version's evaluation, or why it can have none."""
    try:
        return find_or_evaluate(version.snapshot(), dataset, who), ""
    except RetryLater:
        raise
    except BatchlineError as error:
        return None, storable(str(error))
