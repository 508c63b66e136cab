"""Defines registered models, and the counters that number their versions."""

from collections.abc import Iterable

from django.db import models

from batchline.core.metadata import MAX_DESCRIPTION, check_description
from registry.models.fields import storable, validate_name
from registry.models.team import Team


class RegisteredModel(models.Model):
    """A model in the registry: a name that owns versions and aliases."""

    name = models.CharField(max_length=63, unique=True, validators=[validate_name])
    description = models.TextField(blank=True, max_length=MAX_DESCRIPTION)
    tags = models.JSONField(default=dict, editable=False)
    team = models.ForeignKey(Team, models.PROTECT, null=True, related_name="models", editable=False)
    # The other teams whose pipelines may call it.
    shared_with = models.ManyToManyField(Team, related_name="shared_models", editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name = "model"
        default_permissions = ("view", "change", "delete")
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def set_description(self, text: str) -> None:
        check_description(text)
        self.description = storable(text)
        self.save(update_fields=["description"])

    @classmethod
    def lock(cls, pk: int) -> None:
        """Lock the model, so that nobody else changes its versions or aliases in this transaction.

        SQLite has no row locks and needs none: each of its transactions locks the whole database.
        """
        list(cls.objects.select_for_update().filter(pk=pk))

    @classmethod
    def lock_each(cls, rows: Iterable["RegisteredModel"]) -> None:
        """Lock several models, always in the same order, which avoids a deadlock between them."""
        for pk in sorted(row.pk for row in rows):
            cls.lock(pk)


class VersionCounter(models.Model):
    """The last version number given under a name.

    It outlives the model, so that no number is used twice.
    """

    name = models.CharField(max_length=63, primary_key=True)
    last = models.PositiveIntegerField(default=0)
    # The numbers below `last` that were never given, as [first, last] ranges.
    skipped = models.JSONField(default=list)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.name}@{self.last}"

    @classmethod
    def take(cls, name: str, wanted: int | None = None) -> int:
        """Use up and return `wanted` if no version has had it, or else the next number.

        The caller holds the model's lock.
        """
        counter = cls.objects.get_or_create(name=name)[0]
        free = [*counter.skipped, [counter.last + 1, max(counter.last + 1, wanted or 0)]]
        if not (wanted and any(first <= wanted <= last for first, last in free)):
            wanted = counter.last + 1
        counter.last = max(counter.last, wanted)
        counter.skipped = [
            [low, high]
            for first, last in free
            for low, high in ((first, min(last, wanted - 1)), (max(first, wanted + 1), last))
            if low <= high <= counter.last
        ]
        counter.save()
        return wanted
