"""Moving an alias: ask for the move, let a worker run its gate, then switch."""

import time
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from batchline.core.errors import Conflict, NotFound
from batchline.core.names import Ref, check_name
from registry.changes import announce_change
from registry.models import Alias, AliasMove, ModelVersion, RegisteredModel
from registry.models.fields import storable
from registry.pipelines import refuse_if_needed, why_move_breaks
from registry.resolve import find_model, find_version

# A move that no worker takes up fails, so that it cannot go live by surprise much later.
UNCLAIMED = timedelta(seconds=30)


def request_move(model: str, alias: str, number: int, requested_by: str = "") -> AliasMove:
    """Start the gate. The alias is unchanged until the move is done."""
    check_name(alias, "alias")
    expire_moves()
    with transaction.atomic():
        return _start(_at_rest(model, alias), alias, number, requested_by)


def request_rollback(model: str, alias: str, requested_by: str = "") -> AliasMove:
    """Undo the latest move that has not been undone."""
    expire_moves()
    with transaction.atomic():
        row = _at_rest(model, alias)
        find_alias(row, alias)
        number = rollback_target(row, alias)
        if number is None:
            raise Conflict(f"{model}@{alias} has no earlier version to go back to")
        if not row.versions.filter(number=number).exists():
            raise Conflict(f"{model}@{alias} was at version {number} before, which is deleted")
        return _start(row, alias, number, requested_by, is_rollback=True)


def rollback_target(model: RegisteredModel, alias: str) -> int | None:
    """The number that a rollback would move this alias to."""
    moves = model.moves.filter(alias=alias, status=AliasMove.Status.DONE).order_by("pk")
    held: list[int] = []
    for number, is_rollback, is_removal in moves.values_list(
        "to_number", "is_rollback", "is_removal"
    ):
        if is_removal:
            held.clear()
        elif is_rollback:
            held.pop()
        elif held[-1:] != [number]:
            held.append(number)
    return held[-2] if len(held) > 1 else None


def remove_alias(model: str, alias: str, requested_by: str = "") -> None:
    """Take an alias away at once. Its history stays."""
    expire_moves()
    with transaction.atomic():
        row = find_alias(_at_rest(model, alias), alias)
        refuse_if_needed(model, alias)
        AliasMove.objects.create(
            model=row.model,
            alias=alias,
            from_number=row.version.number,
            to_number=row.version.number,
            is_removal=True,
            status=AliasMove.Status.DONE,
            pool=row.version.pool,
            requested_by=requested_by,
            finished_at=timezone.now(),
        )
        row.delete()


def find_alias(model: RegisteredModel, name: str) -> Alias:
    alias = model.aliases.select_related("version").filter(name=storable(name)).first()
    if alias is None:
        raise NotFound(f"{model} has no alias {name[:80]!r}")
    return alias


def wait_for_move(move: AliasMove) -> AliasMove:
    """Return once the move is live; raise Conflict if its gate failed."""
    pause = 0.02
    while move.status == AliasMove.Status.PENDING:
        time.sleep(pause)
        pause = min(pause * 1.3, 0.5)
        expire_moves()
        try:
            move.refresh_from_db(fields=["status", "error", "finished_at"])
        except AliasMove.DoesNotExist:
            raise NotFound(f"{move.model} was deleted") from None
    if move.status == AliasMove.Status.FAILED:
        name = f"{move.model}@{move.alias}"
        raise Conflict(f"{name} was not moved to version {move.to_number}: {move.error}")
    # The worker announces it too, but only after its commit, and it may not live that long.
    announce_change()
    return move


@transaction.atomic
def finish_move(move: AliasMove, error: str = "") -> None:
    """Switch the alias, or record why the gate failed. Only the first call counts."""
    RegisteredModel.lock(move.model_id)
    version = ModelVersion.objects.filter(model=move.model_id, number=move.to_number).first()
    if version is None:
        error = f"version {move.to_number} was deleted"
    # A pipeline may have been saved while the gate ran.
    error = error or why_move_breaks(move.model.name, move.alias, move.to_number)
    won = AliasMove.objects.filter(pk=move.pk, status=AliasMove.Status.PENDING).update(
        status=AliasMove.Status.FAILED if error else AliasMove.Status.DONE,
        error=storable(error)[:4000],
        finished_at=timezone.now(),
    )
    if won and version and not error:
        Alias.objects.update_or_create(
            model_id=move.model_id, name=move.alias, defaults={"version": version}
        )


def expire_moves() -> None:
    overdue = timezone.now() - UNCLAIMED
    for move in AliasMove.objects.filter(status=AliasMove.Status.PENDING, leased_until__lt=overdue):
        finish_move(move, f"no worker of the pool {move.pool!r} took it; start `batchline worker`")


def _at_rest(model: str, alias: str) -> RegisteredModel:
    """The model, locked for this transaction, if no move of this alias is under way."""
    row = find_model(model)
    RegisteredModel.lock(row.pk)
    if row.moves.filter(alias=storable(alias), status=AliasMove.Status.PENDING).exists():
        raise Conflict(f"{model}@{alias} is being moved already; wait for that to end")
    return row


def _start(
    model: RegisteredModel, alias: str, number: int, requested_by: str, is_rollback: bool = False
) -> AliasMove:
    version = find_version(Ref(model.name, number))
    if version.status != ModelVersion.Status.READY:
        reason = f": {version.error}" if version.error else ""
        raise Conflict(f"{version} is {version.status}, not ready{reason}")
    if reason := why_move_breaks(model.name, alias, number):
        raise Conflict(f"{model}@{alias} cannot move to version {number}: {reason}")
    return AliasMove.objects.create(
        model=model,
        alias=alias,
        from_number=model.aliases.filter(name=alias)
        .values_list("version__number", flat=True)
        .first(),
        to_number=number,
        is_rollback=is_rollback,
        pool=version.pool,
        requested_by=requested_by,
    )
