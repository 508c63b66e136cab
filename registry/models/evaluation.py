"""Defines the rows that record a model's data sets, and its versions' evaluations on them."""

from typing import Any

import msgspec
from django.db import models

from batchline.core.errors import BatchlineError
from registry.models.fields import new_uid
from registry.models.model import RegisteredModel
from registry.models.version import Artifact, ModelVersion

# The format version of both tables' JSON columns, and of an evaluation's file of results.
EVALUATION_FORMAT = 1


class _WithOptions(models.Model):
    # No cache holds it.
    announces_changes = False

    format = models.PositiveSmallIntegerField(default=EVALUATION_FORMAT)
    # The name of the file that was sent, and its SHA-256.
    file_name = models.CharField(max_length=255)
    digest = models.CharField(max_length=64)
    # Text, since PostgreSQL's jsonb refuses NUL.
    options_json = models.TextField()
    created_by = models.CharField(max_length=200)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True

    @property
    def options(self) -> dict[str, Any]:
        """Return the options that were given, by their names in the API."""
        if self.format > EVALUATION_FORMAT:
            raise BatchlineError(f"a later release stored {self}; upgrade this one")
        return msgspec.json.decode(self.options_json, type=dict)

    @property
    def label(self) -> str:
        return str(self.options.get("label", ""))


class Dataset(_WithOptions):
    """A file of labelled rows, with the options to read it. It never changes.

    Only those who may change the model's versions may use it, and nobody can download it.
    """

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="datasets")
    name = models.CharField(max_length=63)
    # One that is not kept is deleted when its evaluation ends.
    kept = models.BooleanField(default=True)
    artifact = models.OneToOneField(Artifact, models.PROTECT, related_name="dataset")

    class Meta:
        default_permissions = ()
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(
                fields=["model", "name"], condition=models.Q(kept=True), name="dataset_name"
            )
        ]

    def __str__(self) -> str:
        return f"the data set {self.name}"


class Evaluation(_WithOptions):
    """A run of a version on a data set, and its metrics. It outlives the data set.

    While it runs, it has a job with the same `uid`. One without a label only runs the rows.
    """

    class Status(models.TextChoices):
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"

    uid = models.CharField(max_length=32, unique=True, default=new_uid)
    version = models.ForeignKey(ModelVersion, models.CASCADE, related_name="evaluations")
    # For a pipeline, the version of each step.
    steps = models.JSONField(default=dict)
    dataset = models.ForeignKey(Dataset, models.SET_NULL, null=True, related_name="evaluations")
    dataset_name = models.CharField(max_length=63)
    # Its metrics are among the version's as `prefix/accuracy`. Empty if it has no label.
    prefix = models.CharField(max_length=80, blank=True)
    # A digest of what its metrics depend on, besides the version. One prefix has one such digest.
    terms = models.CharField(max_length=64)

    status = models.CharField(max_length=7, choices=Status, default=Status.RUNNING)
    error_code = models.CharField(max_length=32, blank=True)
    # It may quote the file.
    error = models.TextField(blank=True)
    metrics = models.JSONField(default=dict)
    # The counts, the confusion matrix, the groups and the notes. It may quote the file.
    report_json = models.TextField(default="{}")
    # Each row's label and outputs, as Parquet, for as long as the data set is kept.
    results = models.OneToOneField(Artifact, models.SET_NULL, null=True, related_name="evaluation")
    ended_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"evaluation {self.uid[:8]}"

    @property
    def report(self) -> dict[str, Any]:
        return msgspec.json.decode(self.report_json, type=dict)
