"""Defines a model's versions, and the stored files that they run."""

from typing import Any

import msgspec
from django.core.exceptions import ValidationError
from django.db import models

from batchline.core.config.options import parse_options
from batchline.core.config.runtime_kinds import choose_runtime
from batchline.core.config.version_config import CONFIG_FORMAT, VersionConfig
from batchline.core.errors import BatchlineError
from batchline.core.versions import InspectionResult, Version
from registry.models.fields import Leased, new_uid
from registry.models.model import RegisteredModel
from registry.versions.checks import check_choices


class Artifact(models.Model):
    """Files in the artifact store, under `uid/`. Versions that differ only in config share one."""

    uid = models.CharField(max_length=32, unique=True, default=new_uid, editable=False)
    # SHA-256 of the only file, or of the sorted list of paths and their digests.
    digest = models.CharField(max_length=64, editable=False)
    size = models.PositiveBigIntegerField(editable=False)
    # [{"path", "size", "sha256"}]
    files = models.JSONField(editable=False)
    source = models.CharField(max_length=500, blank=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"sha256:{self.digest}"

    @classmethod
    def unused(cls) -> models.QuerySet["Artifact"]:
        """Return the artifacts that no version, data set or evaluation uses."""
        return cls.objects.filter(versions=None, dataset=None, evaluation=None)

    @property
    def paths(self) -> list[str]:
        return [file["path"] for file in self.files]


class ModelVersion(Leased):
    """A numbered artifact with its config. A worker turns it from pending to ready or failed."""

    class Status(models.TextChoices):
        """Whether a worker has yet to inspect the version, or how the inspection ended."""

        PENDING = "pending"
        READY = "ready"
        FAILED = "failed"

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="versions")
    number = models.PositiveIntegerField(editable=False)
    uid = models.CharField(max_length=32, unique=True, default=new_uid, editable=False)
    status = models.CharField(max_length=8, choices=Status, default=Status.PENDING, editable=False)
    error = models.TextField(blank=True, editable=False)
    # Null once a failed version's files are deleted.
    artifact = models.ForeignKey(
        Artifact, models.PROTECT, null=True, related_name="versions", editable=False
    )
    # Text, since PostgreSQL's jsonb reorders keys and refuses NUL.
    config_json = models.TextField(default="{}", editable=False)
    findings_json = models.TextField(default="{}", editable=False)
    # What its user chose, without what was read from its files. Empty if it was not recorded.
    chosen_json = models.TextField(default="", editable=False)
    format = models.PositiveSmallIntegerField(default=CONFIG_FORMAT, editable=False)
    # A copy of the config's, for workers to search by.
    pool = models.CharField(max_length=63, default="default", editable=False)
    trusted = models.BooleanField(default=False, editable=False)
    description = models.TextField(blank=True, editable=False)
    tags = models.JSONField(default=dict, editable=False)
    metrics = models.JSONField(default=dict, editable=False)
    params = models.JSONField(default=dict, editable=False)
    # A digest of what was sent to register it, by which a repeated registration finds it.
    fingerprint = models.CharField(max_length=64, blank=True, editable=False)
    # The version that it was made from, as name@number. Text, so that it outlives that version.
    parent = models.CharField(max_length=80, blank=True, db_index=True, editable=False)
    created_by = models.CharField(max_length=200, blank=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    # Whether the registration that returned this object found the version, and did not create it.
    unchanged = False

    class Meta:
        verbose_name = "version"
        constraints = [models.UniqueConstraint(fields=["model", "number"], name="version_number")]
        indexes = [models.Index(fields=["status", "pool"])]
        permissions = [("trust_code", "Can register versions that run code")]

    def __str__(self) -> str:
        return f"{self.model.name}@{self.number}"

    def clean(self) -> None:
        """Check the config by the rules of registration, without running the version's code.

        Whether the config suits what is inside the files is left to a worker's inspection.
        """
        try:
            config = parse_options(msgspec.json.decode(self.config_json), VersionConfig)
            check_choices(config)
            if self.artifact:
                choose_runtime(config, self.artifact.paths)
        except msgspec.DecodeError as error:
            raise ValidationError(f"the config is not valid JSON: {error}", "invalid") from error
        except BatchlineError as error:
            raise ValidationError(str(error), error.code) from error

    @classmethod
    def brief(cls) -> models.QuerySet["ModelVersion"]:
        """Return versions for a list, newest first, without their large columns.

        Each one's model, artifact and aliases are fetched with it.
        """
        versions = cls.objects.select_related("model", "artifact").prefetch_related("aliases")
        return versions.defer(
            "config_json", "findings_json", "chosen_json", "artifact__files"
        ).order_by("-pk")

    @classmethod
    def ready_numbers(cls, model: RegisteredModel) -> list[int]:
        """Return the numbers of the model's ready versions, newest first."""
        ready = model.versions.filter(status=cls.Status.READY).order_by("-number")
        return list(ready.values_list("number", flat=True))

    @property
    def config(self) -> VersionConfig:
        return msgspec.json.decode(self.config_json, type=VersionConfig)

    @config.setter
    def config(self, config: VersionConfig) -> None:
        self.config_json = msgspec.json.encode(config).decode()
        self.pool = config.pool

    @property
    def inspection(self) -> InspectionResult:
        return msgspec.json.decode(self.findings_json, type=InspectionResult)

    @inspection.setter
    def inspection(self, inspection: InspectionResult) -> None:
        self.findings_json = msgspec.json.encode(inspection).decode()

    def latest_evaluations(self) -> list[Any]:
        """Return the evaluations whose metrics the version has: the latest of each prefix."""
        done = self.evaluations.filter(status="done").exclude(prefix="").defer("report_json")
        return list({each.prefix: each for each in done.order_by("prefix", "ended_at")}.values())

    def snapshot(self) -> Version:
        """Return a frozen copy, which web processes and workers use without the database."""
        return Version(
            self.uid, self.model.name, self.number, self.config, self.inspection, self.trusted
        )
