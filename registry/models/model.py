from django.db import models

from batchline.core.errors import BadRequest
from registry.models.fields import storable, validate_name

MAX_DESCRIPTION = 20_000


class RegisteredModel(models.Model):
    """A name that owns versions."""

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
        """Until this transaction ends, nobody else changes the model's versions or aliases.

        SQLite has no row locks and needs none: its transactions begin by taking the only one.
        """
        list(cls.objects.select_for_update().filter(pk=pk))


class VersionCounter(models.Model):
    """The last number given under a name. It outlives the model, so no number is reused."""

    name = models.CharField(max_length=63, primary_key=True)
    last = models.PositiveIntegerField(default=0)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name}@{self.last}"
