from django.db import models

from registry.models.fields import Leased, validate_name
from registry.models.model import RegisteredModel
from registry.models.version import ModelVersion


class Alias(models.Model):
    """A movable name for a version. Only a finished AliasMove changes it."""

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="aliases")
    name = models.CharField(max_length=63, validators=[validate_name])
    version = models.ForeignKey(ModelVersion, models.RESTRICT, related_name="aliases")

    class Meta:
        verbose_name_plural = "aliases"
        default_permissions = ("view", "change", "delete")
        constraints = [models.UniqueConstraint(fields=["model", "name"], name="alias_name")]

    def __str__(self) -> str:
        return f"{self.model.name}@{self.name}"

    @classmethod
    def brief(cls) -> models.QuerySet["Alias"]:
        """For lists: by name, with the model and the version's number in the same query."""
        aliases = cls.objects.select_related("model", "version").order_by("model__name", "name")
        return aliases.defer("version__config_json", "version__findings_json")


class AliasMove(Leased):
    """One attempt to move an alias: pending while a worker runs its gate, then history."""

    class Status(models.TextChoices):
        PENDING = "pending"
        DONE = "done"
        FAILED = "failed"

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="moves")
    alias = models.CharField(max_length=63, validators=[validate_name])
    # Numbers, so that the history outlives deleted versions.
    from_number = models.PositiveIntegerField(null=True)
    to_number = models.PositiveIntegerField()
    is_rollback = models.BooleanField(default=False)
    # The alias was taken away from `to_number`. No gate runs for that.
    is_removal = models.BooleanField(default=False)
    status = models.CharField(max_length=8, choices=Status, default=Status.PENDING)
    error = models.TextField(blank=True)
    pool = models.CharField(max_length=63)
    requested_by = models.CharField(max_length=200, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ("view",)
        indexes = [models.Index(fields=["status", "pool"])]
        constraints = [
            models.UniqueConstraint(
                fields=["model", "alias"], condition=models.Q(status="pending"), name="one_move"
            )
        ]

    def __str__(self) -> str:
        return f"{self.model.name}@{self.alias} to version {self.to_number}"

    @property
    def summary(self) -> str:
        if self.is_removal:
            return f"removed from {self.to_number}"
        if self.from_number is None:
            return f"set to {self.to_number}"
        return f"{self.from_number} → {self.to_number}{' (rollback)' if self.is_rollback else ''}"
