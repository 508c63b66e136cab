"""Tells workers what a pending move's gate must load, and records each worker's result."""

from contextlib import suppress

from django.db import IntegrityError, transaction
from django.db.models import F

from batchline.core.names import Ref
from batchline.core.versions import Version
from registry.models import AliasMove, Warming
from registry.models.fields import storable
from registry.versions.pipelines import plan_of
from registry.versions.resolve import find_version


def candidate_of(move: AliasMove) -> Version:
    """Return the version that the move's gate tests."""
    return find_version(Ref(move.model.name, move.candidate)).snapshot()


def models_of(version: Version) -> list[Version]:
    """Return the versions that workers load to serve this one: itself, or a pipeline's steps."""
    if not version.inspection.graph:
        return [version]
    return [step for _, step in plan_of(version).walk() if not step.inspection.graph]


def count_attempt(move: AliasMove) -> int:
    """Count one more start of the move's gate, and return the number of starts so far."""
    AliasMove.objects.filter(pk=move.pk, status=AliasMove.Status.PENDING).update(
        attempts=F("attempts") + 1
    )
    return move.attempts + 1


def is_pending(move: AliasMove) -> bool:
    return AliasMove.objects.filter(pk=move.pk, status=AliasMove.Status.PENDING).exists()


def report(move: AliasMove, worker: str, status: str, error: str = "") -> None:
    """Record a worker's progress in the move's gate. Do nothing if the move has ended."""
    fields = {"status": status, "error": storable(error)[:4000]}
    with suppress(IntegrityError), transaction.atomic():
        if is_pending(move):
            Warming.objects.update_or_create(move_id=move.pk, worker=worker, defaults=fields)
