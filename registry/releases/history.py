"""The history of aliases: adding to it, and reading from it what was live."""

from datetime import datetime
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from batchline.core.errors import BadRequest, NotFound
from registry.auth.people import person_of
from registry.changes import announce_change
from registry.deliveries.webhooks import announce_move
from registry.models import Alias, AliasMove, ArchivedMove, ModelVersion, RegisteredModel
from registry.models.fields import storable
from registry.queries.describe import describe_move
from registry.signals import move_done

MAX_REASON = 2000
_PROTECTIONS = (AliasMove.Kind.PROTECT, AliasMove.Kind.UNPROTECT)


@transaction.atomic
def record(alias: Alias, *, by: str, reason: str = "", **fields: Any) -> AliasMove:
    """Add something that has happened to an alias with no gate. `fields` are AliasMove's."""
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
    """Call it with the model locked."""
    move = AliasMove.objects.create(
        requested_by=requested_by,
        requester=person_of(requested_by),
        reason=check_reason(reason),
        status=status,
        finished_at=None if status in AliasMove.OPEN else timezone.now(),
        **fields,
    )
    tell(move)
    return move


def advance(move: AliasMove, status: str, **fields: Any) -> bool:
    """Take an open move on from the status that it was read with. False if another did first."""
    if status not in AliasMove.OPEN:
        fields["finished_at"] = timezone.now()
    row = AliasMove.objects.filter(pk=move.pk, status=move.status, status__in=AliasMove.OPEN)
    won = bool(row.update(status=status, **fields))
    if won:
        move.refresh_from_db()
        announce_change()
    return won


def tell(move: AliasMove) -> None:
    """Pass a move's new status on, inside the transaction that set it."""
    if move.status == AliasMove.Status.DONE:
        move_done.send(AliasMove, move=move)
    if move.status != AliasMove.Status.PENDING:
        announce_move(move)


def archive(model: RegisteredModel, by: str) -> None:
    """End the history of a model that this transaction deletes, and keep it under its name."""
    for alias in model.aliases.select_related("version").order_by("name"):
        record(alias, by=by, reason="The model was deleted.", is_removal=True)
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
    if len(text) > MAX_REASON:
        raise BadRequest(f"longer than {MAX_REASON} characters", field)
    return storable(text).strip()


def find_move(model: RegisteredModel, number: int) -> AliasMove:
    move = model.moves.filter(pk=number).first()
    if move is None:
        raise NotFound(f"{model} has no move {number}")
    return move


def switches(model: RegisteredModel) -> QuerySet[AliasMove]:
    """The moves that set or removed an alias; those of one alias are in the order they did."""
    return model.moves.filter(kind=AliasMove.Kind.MOVE, status=AliasMove.Status.DONE).order_by("pk")


def aliases_at(model: RegisteredModel, moment: datetime) -> list[Alias]:
    """The aliases as they were then, by name. They are not saved, and versions are only numbers."""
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
            found[move.alias].protected = move.kind == AliasMove.Kind.PROTECT
    return [alias for _, alias in sorted(found.items())]
