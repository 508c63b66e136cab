"""Defines a request to optimize a version, with its outcome."""

import msgspec
from django.db import models

from batchline.core.errors import BatchlineError
from batchline.core.optimization import REPORT_FORMAT, OptimizationReport
from registry.models.fields import Leased, new_uid
from registry.models.model import RegisteredModel
from registry.models.version import Artifact, ModelVersion


class Optimization(Leased):
    """A search for a faster form of a version. A worker of the version's pool carries it out."""

    # No cache holds it.
    announces_changes = False

    class Status(models.TextChoices):
        """Whether it waits for a worker or runs, or how it ended."""

        PENDING = "pending"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"
        CANCELLED = "cancelled"

    OPEN = (Status.PENDING, Status.RUNNING)

    uid = models.CharField(max_length=32, unique=True, default=new_uid)
    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="optimizations")
    # Null once that version is deleted. The report stays with the version that was made.
    original = models.ForeignKey(
        ModelVersion, models.SET_NULL, null=True, related_name="optimizations"
    )
    original_number = models.PositiveIntegerField()
    version = models.ForeignKey(ModelVersion, models.SET_NULL, null=True, related_name="made_by")
    status = models.CharField(max_length=10, choices=Status, default=Status.PENDING, db_index=True)
    allow_loss = models.BooleanField(default=False)
    # Whether the person who asked may register code.
    may_trust_code = models.BooleanField(default=False)
    # The file of rows to check on. It is deleted when the optimization ends.
    data = models.ForeignKey(Artifact, models.SET_NULL, null=True, related_name="+")
    # That file's `name`, and the options with which it is read. Empty if none was given.
    reading = models.JSONField(default=dict)
    # How often a worker has begun it. Only the latest attempt may write to the row.
    attempts = models.PositiveSmallIntegerField(default=0)
    progress = models.TextField(blank=True)
    error = models.TextField(blank=True)
    format = models.PositiveSmallIntegerField(default=REPORT_FORMAT)
    report_json = models.TextField(blank=True)
    created_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"optimization {self.pk} of {self.model}@{self.original_number}"

    @property
    def is_open(self) -> bool:
        return self.status in self.OPEN

    @property
    def report(self) -> OptimizationReport | None:
        if self.format > REPORT_FORMAT:
            raise BatchlineError("a later release stored its report; upgrade this one")
        return msgspec.json.decode(self.report_json or "null", type=OptimizationReport | None)
