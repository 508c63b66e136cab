"""Defines the rows that hold a version's reference data, and what was found of its drift."""

from django.db import models
from django.utils import timezone

from registry.models import ModelVersion

DRIFT_FORMAT = 1


class Reference(models.Model):
    """The profiles of a file that a version is compared with, in place of its example.

    It is as private as a training sample.
    """

    version = models.OneToOneField(ModelVersion, models.CASCADE, primary_key=True, related_name="+")
    format = models.PositiveSmallIntegerField(default=DRIFT_FORMAT)
    name = models.CharField(max_length=255)
    # Compressed JSON.
    data = models.BinaryField()
    rows = models.PositiveBigIntegerField()
    failed_rows = models.PositiveBigIntegerField()
    # How the file was read.
    notes = models.JSONField()
    created_at = models.DateTimeField(auto_now=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class DriftWatch(models.Model):
    """The latest check of a version's drift, and what has been announced of it."""

    version = models.OneToOneField(ModelVersion, models.CASCADE, primary_key=True, related_name="+")
    format = models.PositiveSmallIntegerField(default=DRIFT_FORMAT)
    # The process that moves this forward makes the check. Any other move discards that check.
    due_at = models.DateTimeField(default=timezone.now, db_index=True)
    checked_at = models.DateTimeField(null=True)
    # Compressed JSON. Its distributions name private values.
    report = models.BinaryField(null=True)
    # The report without those, and with fewer columns, for the home page and for Prometheus.
    summary = models.JSONField(null=True)
    # Columns by name: those that never count, those that drift, and those that were announced.
    ignored = models.JSONField(default=list)
    drifted = models.JSONField(default=list)
    announced = models.JSONField(default=list)
    announced_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"the drift of {self.version}"


class DriftScore(models.Model):
    """The scores of a version's last check in one hour."""

    version = models.ForeignKey(ModelVersion, models.CASCADE, related_name="+")
    format = models.PositiveSmallIntegerField(default=DRIFT_FORMAT)
    hour = models.DateTimeField(db_index=True)
    score = models.FloatField()
    drifted = models.BooleanField()
    # The score of each column in the summary, and whether it had drifted, by name.
    columns = models.JSONField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["version", "hour"], name="drift_score_hour")]

    def __str__(self) -> str:
        return f"the drift of {self.version} at {self.hour}"
