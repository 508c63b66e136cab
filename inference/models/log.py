"""Defines the list of the prediction log's files, and the record of deletions from it."""

from datetime import datetime, timedelta
from typing import Any

from django.db import models, transaction
from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver

from batchline.core.config.version_config import LogConfig
from registry.artifacts.collection import delete_log
from registry.models import ModelVersion

LOG_FORMAT = 1
READ_LOG = "inference.read_log"


class LogFile(models.Model):
    """A Parquet file of a version's log. It never changes: another takes its place."""

    version = models.ForeignKey(ModelVersion, models.CASCADE, related_name="log_files")
    path = models.CharField(max_length=100, unique=True)
    rows = models.PositiveIntegerField()
    # In bytes: stored, and as a table.
    size = models.PositiveBigIntegerField()
    memory = models.PositiveBigIntegerField()
    first_time = models.DateTimeField()
    last_time = models.DateTimeField()
    # The version's `keep_days`, or its last one if it logs no more.
    keep = models.DurationField()
    # How many times its rows have been merged.
    level = models.PositiveSmallIntegerField(default=0)
    # The last `LogErasure` that has been applied to it.
    erased_through = models.PositiveBigIntegerField(default=0, db_index=True)
    format = models.PositiveSmallIntegerField(default=LOG_FORMAT)

    class Meta:
        verbose_name = "prediction log"
        default_permissions = ()
        permissions = [("read_log", "Can read the prediction log, and delete from it")]

    def __str__(self) -> str:
        return self.path

    def unchanged(self) -> models.QuerySet["LogFile"]:
        """Return a query that finds this row, unless its file has been replaced."""
        return LogFile.objects.filter(path=self.path)


class LogErasure(models.Model):
    """A deletion from a model's log. It is kept for as long as its rows might yet arrive."""

    model = models.CharField(max_length=63)
    # A digest of each id, with the id's hash in the log. The ids may be personal data themselves.
    digests = models.JSONField()
    created_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"a deletion from the log of {self.model}"

    @classmethod
    def last_key(cls) -> int:
        return cls.objects.aggregate(last=models.Max("pk"))["last"] or 0

    @classmethod
    def since(cls, time: datetime) -> list["LogErasure"]:
        return list(cls.objects.filter(created_at__gte=time))


def keep_of(version: ModelVersion) -> timedelta:
    """Return how long a version's rows are kept: as its config says now, or else as it last did.

    The version is read again, since an edit may have come while a file was written.
    """
    now = ModelVersion.objects.filter(pk=version.pk).first()
    if log := now and now.config.log:
        return timedelta(days=log.keep_days)
    last = LogFile.objects.filter(version=version.pk).last()
    return last.keep if last else timedelta(days=(version.config.log or LogConfig()).keep_days)


@receiver(post_save, sender=ModelVersion)
def _follow_keep_days(instance: ModelVersion, update_fields: Any, **_: Any) -> None:
    if "config_json" in (update_fields or ()) and (log := instance.config.log):
        instance.log_files.update(keep=timedelta(days=log.keep_days))


@receiver(post_delete, sender=ModelVersion)
def _delete_with_version(instance: ModelVersion, **_: Any) -> None:
    transaction.on_commit(lambda: delete_log(instance.uid))
