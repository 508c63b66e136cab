"""Defines the row that holds two versions' metrics on one data set, compared row by row."""

from django.db import models

from registry.models import Dataset, Evaluation, ModelVersion
from registry.models.fields import Leased

# The format version of `pairing_json`.
ASSESSMENT_FORMAT = 1


class Assessment(Leased):
    """A candidate's evaluation beside a baseline's. It is computed once, when both have ended."""

    format = models.PositiveSmallIntegerField(default=ASSESSMENT_FORMAT)
    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="+")
    candidate = models.ForeignKey(ModelVersion, models.CASCADE, related_name="+")
    baseline = models.ForeignKey(ModelVersion, models.CASCADE, null=True, related_name="+")
    # Null for a version that cannot be evaluated on the data set.
    candidate_evaluation = models.ForeignKey(
        Evaluation, models.CASCADE, null=True, related_name="+"
    )
    baseline_evaluation = models.ForeignKey(Evaluation, models.CASCADE, null=True, related_name="+")
    # When its evaluations were last looked for.
    asked_at = models.DateTimeField()
    pairing_json = models.TextField(blank=True)
    # Whether the pairing has its intervals.
    complete = models.BooleanField(default=False, db_index=True)
    crashes = models.PositiveSmallIntegerField(default=0)
    error = models.TextField(blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"assessment {self.pk}"
