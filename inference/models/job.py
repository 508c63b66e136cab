"""Defines the rows that record a job and its saved results."""

import msgspec
from django.db import models
from django.dispatch import receiver

from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.names import parse_ref
from inference.jobs.options import JobOptions
from registry.models import RegisteredModel
from registry.models.fields import Leased, new_uid
from registry.signals import deleting

# The format version of a job's JSON columns and of its parts' files.
JOB_FORMAT = 3


class Job(Leased):
    """A run of one version over a file's rows. The feeder that holds its lease queues them."""

    class Status(models.TextChoices):
        PENDING = "pending"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"
        CANCELLED = "cancelled"

    OPEN = (Status.PENDING, Status.RUNNING)
    # The `owner` of the jobs that run evaluations. No list shows them: their rows are private.
    EVALUATIONS = "(evaluation)"

    uid = models.CharField(max_length=32, unique=True, default=new_uid)
    format = models.PositiveSmallIntegerField(default=JOB_FORMAT)
    # The prefix of the key that made it; empty for the admin and the local command.
    owner = models.CharField(max_length=12, blank=True)
    created_by = models.CharField(max_length=200)
    # Digests of the Idempotency-Key, and of what was sent with it.
    idempotency = models.CharField(max_length=64, blank=True)
    digest = models.CharField(max_length=64, blank=True)

    # Names, not rows: the output outlives the version.
    model_name = models.CharField("model", max_length=63)
    version_number = models.PositiveIntegerField()
    # For a pipeline, the version of each step.
    steps = models.JSONField(default=dict)
    input_name = models.CharField(max_length=255)
    # The stored input's name. It is empty until an input in a bucket has been fetched.
    input = models.CharField(max_length=100, blank=True, default="input")
    # Text, since PostgreSQL's jsonb refuses NUL.
    options_json = models.TextField()
    callback_url = models.TextField(blank=True)

    status = models.CharField(max_length=9, choices=Status, default=Status.PENDING)
    # Retrying the failed rows is another pass over the file.
    passes = models.PositiveIntegerField(default=1)
    # Feeders that have died since the last part was saved.
    crashes = models.PositiveSmallIntegerField(default=0)
    rows = models.PositiveBigIntegerField(null=True)
    done_rows = models.PositiveBigIntegerField(default=0)
    error_counts = models.JSONField(default=dict)
    # Rows a second, since the job last started or resumed.
    rate = models.FloatField(null=True)
    # How results are written as CSV: the fields of `OutputDialect`, once the input shows them.
    dialect = models.JSONField(default=dict)
    notes = models.JSONField(default=list)
    warning = models.TextField(blank=True)
    error_code = models.CharField(max_length=32, blank=True)
    error = models.TextField(blank=True)
    # The output file's name, set only once that file is whole.
    output = models.CharField(max_length=100, blank=True)
    # The size of its input, parts and output. Null until it has been measured.
    stored_bytes = models.PositiveBigIntegerField(null=True)

    created_at = models.DateTimeField(auto_now_add=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["status"]), models.Index(fields=["owner"])]
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "idempotency"],
                condition=~models.Q(idempotency=""),
                name="job_idempotency",
            )
        ]

    def __str__(self) -> str:
        return f"{'evaluation' if self.is_evaluation else 'job'} {self.uid[:8]}"

    @property
    def is_evaluation(self) -> bool:
        """Whether it runs the evaluation that has the same `uid`."""
        return self.owner == self.EVALUATIONS

    @property
    def ref(self) -> str:
        return f"{self.model_name}@{self.version_number}"

    @property
    def options(self) -> JobOptions:
        return msgspec.json.decode(self.options_json, type=JobOptions)

    @property
    def is_open(self) -> bool:
        return self.status in self.OPEN

    @property
    def errors(self) -> int:
        return sum(self.error_counts.values())

    @property
    def can_retry(self) -> bool:
        return not self.is_open and (self.status != self.Status.DONE or self.errors > 0)

    @property
    def retry_may_help(self) -> bool:
        """Whether a retry could end otherwise. It cannot if the file or an option is at fault."""
        if self.status == self.Status.DONE:
            return bool(self.error_counts.keys() - {InvalidInput.code})
        return self.can_retry and self.error_code not in (BadRequest.code, TooLarge.code)

    @property
    def has_input(self) -> bool:
        """Whether the input is still stored, which it is until every row has succeeded."""
        return bool(self.input) and (self.status != self.Status.DONE or self.errors > 0)

    @property
    def has_output(self) -> bool:
        return bool(self.output) and not self.is_open


class JobPart(models.Model):
    """The saved results of some rows. A pass's parts follow each other with no gap or overlap."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="parts")
    pass_number = models.PositiveIntegerField()
    start = models.PositiveBigIntegerField()
    rows = models.PositiveIntegerField()
    error_counts = models.JSONField()
    file = models.CharField(max_length=100)

    class Meta:
        default_permissions = ()
        ordering = ["start"]
        constraints = [
            models.UniqueConstraint(fields=["job", "pass_number", "start"], name="job_part_start")
        ]

    def __str__(self) -> str:
        return self.file


@receiver(deleting)
def _jobs_needing(model: RegisteredModel, number: int | None, **_: object) -> list[str]:
    return [
        f"the {job}"
        for job in Job.objects.filter(status__in=Job.OPEN)
        if any(
            ref.model == model.name and number in (None, ref.target)
            for ref in map(parse_ref, (job.ref, *job.steps.values()))
        )
    ]
