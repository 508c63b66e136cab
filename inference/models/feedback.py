"""Defines the labels that callers send for logged items, and what was computed from them."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from django.db import models
from django.dispatch import receiver
from django.utils import timezone

from inference.quality.log.signals import erased
from registry.models import RegisteredModel

T = TypeVar("T")

QUALITY_FORMAT = 1
_MOST_IN_A_QUERY = 5000


class FeedbackLabel(models.Model):
    """The true answer for one item of a model. It is as private as the prediction log.

    Either id may be empty, if the other is enough to tell the item.
    """

    model = models.ForeignKey(RegisteredModel, models.CASCADE, related_name="labels")
    request_id = models.CharField(max_length=32, blank=True)
    item_id = models.CharField(max_length=256, blank=True)
    # Only without a request id: the API key that sent the item, or empty for any.
    key = models.CharField(max_length=12, blank=True)
    value = models.TextField()
    # Its place in the order of arrival. A higher one wins, whatever the machines' clocks say.
    revision = models.PositiveBigIntegerField()
    received_at = models.DateTimeField()

    class Meta:
        verbose_name = "feedback"
        default_permissions = ("add",)
        constraints = [
            models.UniqueConstraint(
                fields=["model", "request_id", "item_id", "key"], name="one_label"
            )
        ]

    def __str__(self) -> str:
        return f"label {self.pk}"


class ModelQuality(models.Model):
    """The latest metrics of a model that has had feedback. It holds no label and no item's id."""

    model = models.OneToOneField(
        RegisteredModel, models.CASCADE, primary_key=True, related_name="+"
    )
    format = models.PositiveSmallIntegerField(default=QUALITY_FORMAT)
    # It grows with every change of the labels.
    revision = models.PositiveBigIntegerField(default=0)
    revised_at = models.DateTimeField(default=timezone.now)
    # At least as many as it has labels.
    most_labels = models.PositiveBigIntegerField(default=0)
    # The process that moves this forward may compute the metrics.
    due_at = models.DateTimeField(default=timezone.now, db_index=True)

    # When the last computation began, with the revision and a digest of all else that it read.
    computed_at = models.DateTimeField(null=True)
    computed_revision = models.PositiveBigIntegerField(default=0)
    computed_from = models.CharField(max_length=64, blank=True)
    # Text, since PostgreSQL's jsonb refuses NUL.
    report_json = models.TextField(default="{}")
    # The keys of the labels that matched an item, as compressed differences.
    matched = models.BinaryField(default=b"")
    # Why the last try failed.
    error = models.TextField(blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"the quality of {self.model}"


def in_parts(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split values into parts that a query can list."""
    return (values[at : at + _MOST_IN_A_QUERY] for at in range(0, len(values), _MOST_IN_A_QUERY))


@receiver(erased)
def _erase_labels(
    model: str,
    ids: Sequence[str],
    items: Sequence[tuple[str, str]],
    own: Sequence[str],
    **_: Any,
) -> None:
    """Delete the labels of items that are deleted from the log, however they name them."""
    if not (state := ModelQuality.objects.filter(model__name=model)).exists():
        return
    labels = FeedbackLabel.objects.filter(model__name=model)
    for some in in_parts(ids):
        labels.filter(models.Q(request_id__in=some) | models.Q(item_id__in=some)).delete()
    for some in in_parts([*{*own}]):
        labels.filter(request_id="", item_id__in=some).delete()
    for pairs in in_parts(items):
        gone = {*pairs, *((request_id, "") for request_id, _ in pairs)}
        near = labels.filter(request_id__in={request_id for request_id, _ in pairs})
        named = near.values_list("pk", "request_id", "item_id")
        for keys in in_parts([row[0] for row in named if row[1:] in gone]):
            FeedbackLabel.objects.filter(pk__in=keys).delete()
    state.update(revision=models.F("revision") + 1, revised_at=timezone.now())
