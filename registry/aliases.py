"""Moving an alias: ask for the move, let a worker run its gate, then switch."""

from datetime import timedelta

from django.db import IntegrityError, transaction
from django.utils import timezone

from batchline.core.errors import Conflict, NotFound
from batchline.core.names import Ref, check_name
from registry.models import Alias, AliasMove, ModelVersion
from registry.resolve import find_model, find_version

# A move that no worker takes up fails, so that it cannot go live by surprise much later.
UNCLAIMED = timedelta(seconds=30)


def request_move(
    model: str, alias: str, number: int, requested_by: str = "", is_rollback: bool = False
) -> AliasMove:
    """Start the gate. The alias is unchanged until the move is done."""
    check_name(alias, "alias")
    version = find_version(Ref(model, number))
    if version.status != ModelVersion.Status.READY:
        reason = f": {version.error}" if version.error else ""
        raise Conflict(f"{version} is {version.status}, not ready{reason}")
    expire_moves()
    current = version.model.aliases.filter(name=alias).select_related("version").first()
    try:
        with transaction.atomic():
            return AliasMove.objects.create(
                model=version.model,
                alias=alias,
                from_number=current.version.number if current else None,
                to_number=number,
                is_rollback=is_rollback,
                pool=version.pool,
                requested_by=requested_by,
            )
    except IntegrityError as error:
        raise Conflict(f"{model}@{alias} is being moved already; wait for that to end") from error


def request_rollback(model: str, alias: str, requested_by: str = "") -> AliasMove:
    """Undo the latest move that has not been undone."""
    moves = find_model(model).moves.filter(alias=alias, status=AliasMove.Status.DONE)
    held: list[int] = []
    for number, is_rollback in moves.order_by("pk").values_list("to_number", "is_rollback"):
        if is_rollback:
            held.pop()
        elif held[-1:] != [number]:
            held.append(number)
    if not held:
        raise NotFound(f"{model} has no alias {alias!r}")
    if len(held) < 2:
        raise Conflict(f"{model}@{alias} has no earlier version to go back to")
    return request_move(model, alias, held[-2], requested_by, is_rollback=True)


@transaction.atomic
def finish_move(move: AliasMove, error: str = "") -> None:
    """Switch the alias, or record why the gate failed. Only the first call counts."""
    version = ModelVersion.objects.filter(model=move.model_id, number=move.to_number).first()
    if version is None:
        error = f"version {move.to_number} was deleted"
    won = AliasMove.objects.filter(pk=move.pk, status=AliasMove.Status.PENDING).update(
        status=AliasMove.Status.FAILED if error else AliasMove.Status.DONE,
        error=error.replace("\0", "")[:4000],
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
