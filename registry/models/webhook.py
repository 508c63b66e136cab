"""Defines the addresses that subscribe to the events of aliases."""

from django.db import models

from registry.models.fields import validate_name


class Webhook(models.Model):
    """An address that is told what happens to aliases."""

    announces_changes = False

    name = models.CharField(max_length=63, unique=True, validators=[validate_name])
    url = models.CharField("URL", max_length=2000)
    # Empty for all. Names, as a key has.
    model_names = models.JSONField(default=list, blank=True)
    created_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ("view", "add", "delete")
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name
