"""Defines models' other names, and the history of who gave and removed them."""

from django.db import models

from batchline.core.names import MAX_OTHER_NAME_LENGTH
from registry.models.model import RegisteredModel


class OtherName(models.Model):
    """A name, beside its own, by which the language routes find a model."""

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="other_names")
    name = models.CharField(max_length=MAX_OTHER_NAME_LENGTH, unique=True)

    class Meta:
        default_permissions = ()
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class NameChange(models.Model):
    """A record that a model was given an other name, or lost one. It outlives the model."""

    announces_changes = False

    model_name = models.CharField(max_length=63, db_index=True)
    name = models.CharField(max_length=MAX_OTHER_NAME_LENGTH)
    is_removal = models.BooleanField(default=False)
    changed_by = models.CharField(max_length=200, blank=True)
    changed_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        default_permissions = ()
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"{self.name} {self.change}"

    @property
    def change(self) -> str:
        return "removed" if self.is_removal else "added"
