"""Defines the table that keeps the history of deleted models."""

from django.db import models


class ArchivedMove(models.Model):
    """An entry of a deleted model's history. Its id is the one that the move had."""

    announces_changes = False

    id = models.BigIntegerField(primary_key=True)
    model_name = models.CharField(max_length=63, db_index=True)
    alias = models.CharField(max_length=63)
    status = models.CharField(max_length=16)
    # The move as the API gave it.
    entry = models.JSONField()
    format = models.PositiveSmallIntegerField(default=1)

    class Meta:
        default_permissions = ("view",)
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"{self.model_name}@{self.alias}"
