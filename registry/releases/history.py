"""Writes the history of aliases, and reads from it where they pointed at a given time."""

from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from batchline.core.errors import BadRequest, NotFound
from registry.auth.people import person_of
from registry.changes import announce_change
from registry.deliveries.webhooks import announce_move
from registry.models import (
    Alias,
    AliasMove,
    ArchivedMove,
    Challenger,
    ModelVersion,
    RegisteredModel,
)
from registry.models.fields import storable
from registry.queries.describe import describe_move

MAX_REASON = 2000
_PROTECTIONS = (AliasMove.Kind.PROTECT, AliasMove.Kind.PIN, AliasMove.Kind.UNPROTECT)


@transaction.atomic
def record(alias: Alias, *, by: str, reason: str = "", **fields: Any) -> AliasMove:
    """Add an entry for a change that has no gate. `fields` are passed to AliasMove."""
    version = alias.version
    defaults: dict[str, Any] = {"from_number": version.number, "status": AliasMove.Status.DONE}
    return add(
        model=alias.model,
        alias=alias.name,
        to_number=version.number,
        pool=version.pool,
        requested_by=by,
        reason=reason,
        **defaults | fields,
    )


def add(*, requested_by: str, reason: str, status: str, **fields: Any) -> AliasMove:
    """Create a history entry and announce it. The caller must hold the model's lock."""
    move = AliasMove.objects.create(
        requested_by=requested_by,
        requester=person_of(requested_by),
        reason=check_reason(reason),
        status=status,
        finished_at=None if status in AliasMove.OPEN else timezone.now(),
        **fields,
    )
    notify(move)
    return move


def advance(move: AliasMove, status: str, **fields: Any) -> bool:
    """Change an open move's status, by compare-and-set on the status that it was read with.

    Return False if another process changed it first.
    """
    if status not in AliasMove.OPEN:
        fields["finished_at"] = timezone.now()
    row = AliasMove.objects.filter(pk=move.pk, status=move.status, status__in=AliasMove.OPEN)
    won = bool(row.update(status=status, **fields))
    if won:
        move.refresh_from_db()
        announce_change()
    return won


def notify(move: AliasMove) -> None:
    """Queue the webhooks that a move's new status calls for.

    Call it inside the transaction that set the status.
    """
    if move.status not in AliasMove.UNDER_WAY:
        announce_move(move)


def end_challenger(row: Challenger, by: str, reason: str, kind: str = "") -> None:
    """End a canary or a shadow, with an entry of `kind`, by default the one that says it ended.

    The caller must hold the model's lock.
    """
    alias, number = row.alias, row.version.number
    ended = record(alias, kind=kind or f"{row.kind}_end", by=by, reason=reason, challenger=number)
    # Otherwise a change of its share that is under way would bring it back.
    changes = alias.model.moves.filter(alias=alias.name, kind=row.kind, challenger=number)
    for move in changes.filter(status__in=AliasMove.OPEN):
        advance(move, AliasMove.Status.FAILED, error=f"overtaken by: {ended.summary}")
        notify(move)
    row.delete()


def record_removal(alias: Alias, by: str, reason: str) -> AliasMove:
    """End an alias's canary and shadow, and add the entry for its removal."""
    for row in alias.challengers.order_by("kind"):
        end_challenger(row, by, "The alias was removed.")
    return record(alias, by=by, reason=reason, is_removal=True)


def archive(model: RegisteredModel, by: str) -> None:
    """Record the removal of a model's aliases, and copy its history to the archive.

    Call it inside the transaction that deletes the model.
    """
    for alias in model.aliases.select_related("version").order_by("name"):
        record_removal(alias, by, "The model was deleted.")
    ArchivedMove.objects.bulk_create(
        ArchivedMove(
            id=move.pk,
            model_name=model.name,
            alias=move.alias,
            status=move.status,
            entry=describe_move(move),
        )
        for move in model.moves.all()
    )


def check_reason(text: str, field: str = "reason") -> str:
    """Return a reason or comment as it will be stored. Raise BadRequest if it is too long."""
    if len(text) > MAX_REASON:
        raise BadRequest(f"longer than {MAX_REASON} characters", field)
    return storable(text).strip()


def find_move(model: RegisteredModel, number: int) -> AliasMove:
    move = model.moves.filter(pk=number).first()
    if move is None:
        raise NotFound(f"{model} has no move {number}")
    return move


def switches(model: RegisteredModel) -> QuerySet[AliasMove]:
    """Return the completed moves that set or removed an alias, oldest first."""
    return model.moves.filter(kind=AliasMove.Kind.MOVE, status=AliasMove.Status.DONE).order_by("pk")


def aliases_at(model: RegisteredModel, moment: datetime) -> list[Alias]:
    """Return the model's aliases as they were at `moment`, sorted by name.

    The rows are rebuilt from history and are not saved. Their versions have only a model and a
    number.
    """
    if not 1970 < moment.year < 9999:
        raise BadRequest("expected a year between 1971 and 9998", "at")
    done = model.moves.filter(status=AliasMove.Status.DONE, finished_at__lte=moment)
    found: dict[str, Alias] = {}
    for move in done.order_by("pk"):
        if move.kind == AliasMove.Kind.MOVE and move.is_removal:
            found.pop(move.alias, None)
        elif move.kind == AliasMove.Kind.MOVE:
            alias = found.setdefault(move.alias, Alias(model=model, name=move.alias))
            alias.version = ModelVersion(model=model, number=move.to_number)
        # Machines' clocks differ, so it may seem to have come before the alias did.
        elif move.kind in _PROTECTIONS and move.alias in found:
            found[move.alias].protected = move.kind != AliasMove.Kind.UNPROTECT
            found[move.alias].pins_steps = move.kind == AliasMove.Kind.PIN
    return [alias for _, alias in sorted(found.items())]
