"""Defines the table of changes to the registry that Redis has yet to hear of."""

from django.db import models


class UnannouncedChange(models.Model):
    """Stands for a change from its transaction until the epoch has been raised (an outbox)."""

    announces_changes = False

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"change {self.pk}"
