"""Defines what an import remembers between its runs."""

from django.db import models

from registry.models.model import RegisteredModel

IMPORT_RECORD_FORMAT = 1


class ImportRecord(models.Model):
    """What an import last brought over of a model, or of one of its versions.

    The next run compares both sides with it, to tell which of them has changed. It outlives a
    deleted version, which is therefore not imported again.
    """

    # No cache holds it.
    announces_changes = False

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="import_records")
    key = models.CharField(max_length=100)
    format = models.PositiveSmallIntegerField(default=IMPORT_RECORD_FORMAT)
    # Text, since PostgreSQL's jsonb refuses NUL.
    data_json = models.TextField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["model", "key"], name="import_record_key")]

    def __str__(self) -> str:
        return f"{self.model} {self.key}"
