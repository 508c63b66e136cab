"""Defines registered models, and the counters that number their versions."""

from django.db import models

from batchline.core.errors import BadRequest
from registry.models.fields import storable, validate_name

MAX_DESCRIPTION = 20_000


class RegisteredModel(models.Model):
    """A model in the registry: a name that owns versions and aliases."""

    name = models.CharField(max_length=63, unique=True, validators=[validate_name])
    description = models.TextField(blank=True, max_length=MAX_DESCRIPTION)
    tags = models.JSONField(default=dict, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name = "model"
        default_permissions = ("view", "change", "delete")
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def set_description(self, text: str) -> None:
        if len(text) > MAX_DESCRIPTION:
            raise BadRequest(f"longer than {MAX_DESCRIPTION} characters", "description")
        self.description = storable(text)
        self.save(update_fields=["description"])

    @classmethod
    def lock(cls, pk: int) -> None:
        """Lock the model, so that nobody else changes its versions or aliases in this transaction.

        SQLite has no row locks and needs none: each of its transactions locks the whole database.
        """
        list(cls.objects.select_for_update().filter(pk=pk))


class VersionCounter(models.Model):
    """The last version number given under a name.

    It outlives the model, so that no number is used twice.
    """

    name = models.CharField(max_length=63, primary_key=True)
    last = models.PositiveIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name}@{self.last}"
