"""Moves aliases from one version to another.

A move is requested, then approved if the alias is protected, and then evaluated if the alias has
requirements. Workers then run its gate, and the alias switches only if the gate passes.
"""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from batchline.core.errors import Conflict, Forbidden, NotFound
from batchline.core.names import FIRST_READY, LIVE, Ref, check_name
from registry.auth.people import person_of
from registry.changes import announce_change
from registry.models import Alias, AliasMove, Challenger, ModelVersion, RegisteredModel
from registry.models.fields import new_uid, storable
from registry.releases import history
from registry.releases.compatibility import breaking_changes
from registry.versions.pipelines import pin_pipeline, refuse_if_needed, why_move_breaks
from registry.versions.pools import how_to_start, why_unserved
from registry.versions.resolve import find_model, find_version

Kind, Status = AliasMove.Kind, AliasMove.Status

# A move that no worker takes up fails, so that it cannot go live by surprise much later.
UNCLAIMED = timedelta(seconds=30)
# For this long, the approval of a move also covers undoing it.
UNDO_WINDOW = timedelta(days=7)


def request_move(
    model: str,
    alias: str,
    number: int,
    requested_by: str = "",
    *,
    reason: str = "",
    allow_breaking: bool = False,
    expected: int | None = None,
) -> AliasMove:
    """Request a move, which starts its gate or, on a protected alias, waits for approval.

    The alias is unchanged until the move is done. With `expected`, the alias must now be at that
    version; 0 means that it must not exist. A move to the alias's own version only runs the gate.
    """
    check_name(alias, "alias")
    expire_moves()
    with transaction.atomic():
        row = lock_for_change(model, alias, expected)
        return _start(row, alias, number, requested_by, reason, allow_breaking)


def request_rollback(
    model: str, alias: str, requested_by: str = "", *, reason: str = "", expected: int | None = None
) -> AliasMove:
    """Request a move that undoes the latest one not yet undone.

    Breaking changes are recorded on the move, and do not stop it. Nor do the alias's requirements,
    or a move that is under way, which fails.
    """
    expire_moves()
    with transaction.atomic():
        row = lock_for_change(model, alias, expected, is_rollback=True)
        number = earlier_version(find_alias(row, alias)).number
        return _start(row, alias, number, requested_by, reason, True, is_rollback=True)


def set_first_live(version: ModelVersion) -> None:
    """Give `live` to a version that has just become ready, if the model has never had that alias.

    If `live` has requirements, this only starts a move. The caller must hold the model's lock.
    """
    model, by = version.model, version.created_by
    if model.moves.filter(alias=LIVE, kind=Kind.MOVE, status=Status.DONE).exists():
        return
    if not model.requirements.filter(alias=LIVE).exists():
        alias = Alias.objects.create(model=model, name=LIVE, version=version)
        history.record(alias, by=by, reason=FIRST_READY, from_number=None)
    elif not model.moves.filter(alias=LIVE, status__in=AliasMove.UNDER_WAY).exists():
        _start(model, LIVE, version.number, by, FIRST_READY, False)


def request_trial(
    model: str,
    alias: str,
    *,
    kind: str,
    challenger: int,
    requested_by: str,
    details: Mapping[str, Any],
    reason: str = "",
    allow_breaking: bool = False,
) -> AliasMove:
    """Request the move that puts a canary or a shadow through the gate.

    A shadow answers no caller, so it needs no approval and is not checked for breaking changes.
    """
    expire_moves()
    with transaction.atomic():
        row = lock_for_change(model, alias)
        find_alias(row, alias)
        return _start(
            row, alias, challenger, requested_by, reason, allow_breaking, kind=kind, details=details
        )


def rollback_target(model: RegisteredModel, alias: str) -> int | None:
    """Return the version number that a rollback would move this alias to, if there is one."""
    moves = history.switches(model).filter(alias=alias)
    stack: list[int] = []
    for before, number, is_rollback, is_removal in moves.values_list(
        "from_number", "to_number", "is_rollback", "is_removal"
    ):
        if is_removal:
            stack.clear()
        elif is_rollback:
            stack.pop()
        # A move to the alias's own version may have been approved before an earlier request was.
        elif not stack or number not in (before, stack[-1]):
            stack.append(number)
    return stack[-2] if len(stack) > 1 else None


def earlier_version(alias: Alias) -> ModelVersion:
    """Return the version that a rollback would move this alias to, or raise Conflict."""
    number = rollback_target(alias.model, alias.name)
    if number is None:
        raise Conflict(f"{alias} has no earlier version to go back to")
    version = alias.model.versions.filter(number=number).first()
    if version is None:
        raise Conflict(f"{alias} was at version {number} before, which is deleted")
    return version


def rollback_needs_approval(alias: Alias) -> bool:
    """Return whether a second person must approve a rollback of this alias.

    A protected alias needs approval, unless the rollback undoes a move that was itself approved
    within `UNDO_WINDOW`.
    """
    if not alias.protected:
        return False
    last = history.switches(alias.model).filter(alias=alias.name).last()
    return not (
        last
        and last.decided_at
        and last.decided_at > timezone.now() - UNDO_WINDOW
        and not last.is_rollback
        and last.from_number != last.to_number
    )


def versions_in_reach(alias: Alias) -> list[ModelVersion]:
    """Return the versions that can answer an alias's callers with no new request for approval.

    Those are its own, its canary's, those of its open moves, and the one that a rollback restores.
    """
    moves = alias.model.moves.filter(alias=alias.name, status__in=AliasMove.OPEN)
    canaries = alias.challengers.filter(kind=Challenger.Kind.CANARY)
    numbers = {
        alias.version.number,
        *canaries.values_list("version__number", flat=True),
        *(move.candidate for move in moves if move.changes_answers),
        rollback_target(alias.model, alias.name) or 0,
    }
    return list(alias.model.versions.filter(number__in=numbers).order_by("number"))


def remove_alias(model: str, alias: str, requested_by: str = "", reason: str = "") -> None:
    """Remove an alias immediately, with no gate. Its challengers end, and its history is kept."""
    expire_moves()
    with transaction.atomic():
        row = find_alias(lock_for_change(model, alias), alias)
        if row.protected:
            raise Conflict(f"{row} is protected; have its protection lifted first")
        refuse_if_needed(model, alias)
        _outdate_requests(history.record_removal(row, requested_by, reason))
        row.delete()


def find_alias(model: RegisteredModel, name: str) -> Alias:
    alias = model.aliases.select_related("version").filter(name=storable(name)).first()
    if alias is None:
        raise NotFound(f"{model} has no alias {name[:80]!r}")
    return alias


def ready_version(model: RegisteredModel, number: int) -> ModelVersion:
    """Return a version that an alias may point at, or raise NotFound or Conflict."""
    version = find_version(Ref(model.name, number))
    if version.status != ModelVersion.Status.READY:
        cause = f": {version.error}" if version.error else ""
        raise Conflict(f"{version} is {version.status}, not ready{cause}")
    return version


def wait_for_move(move: AliasMove) -> AliasMove:
    """Block until the move's gate ends, and raise Conflict unless the move is done.

    A move that awaits approval is returned immediately.
    """
    pause = 0.02
    while move.status in AliasMove.UNDER_WAY:
        time.sleep(pause)
        pause = min(pause * 1.3, 0.5)
        expire_moves()
        try:
            move.refresh_from_db()
        except AliasMove.DoesNotExist:
            raise NotFound("the model was deleted") from None
    if move.status not in (Status.DONE, Status.AWAITING):
        raise Conflict(f"{move.model}@{move.alias} {move.refusal}: {move.cause}")
    # The worker announces it too, but only after its commit, and it may not live that long.
    announce_change()
    return move


@transaction.atomic
def finish_move(move: AliasMove, error: str = "") -> None:
    """Carry out a pending move, or record why its gate failed. Later calls do nothing."""
    RegisteredModel.lock(move.model_id)
    pending = AliasMove.objects.filter(pk=move.pk, status=Status.PENDING).first()
    if pending is None:
        return
    version = pending.model.versions.filter(number=move.candidate).first()
    if version is None:
        error = f"version {move.candidate} was deleted"
    elif not error and move.changes_answers:
        # A pipeline may have been saved while the gate ran.
        error = why_move_breaks(move.model.name, move.alias, move.candidate)
    history.advance(pending, Status.FAILED if error else Status.DONE, error=storable(error)[:4000])
    if version and not error:
        (_switch if move.kind == Kind.MOVE else _start_challenger)(pending, version)
    history.notify(pending)


@transaction.atomic
def finish_evaluation(move: AliasMove, error: str = "") -> None:
    """Start the gate of a move that meets its requirements, or fail it. Later calls do nothing."""
    RegisteredModel.lock(move.model_id)
    if row := AliasMove.objects.filter(pk=move.pk, status=Status.EVALUATING).first():
        if error:
            _fail(row, error)
        else:
            history.advance(row, Status.PENDING, **gate_fields(row))


def gate_fields(move: AliasMove) -> dict[str, Any]:
    """Return the fields with which a move that has waited goes on."""
    # The version may have changed pools meanwhile.
    pool = move.model.versions.get(number=move.candidate).pool
    return {"pool": pool, "lease_owner": "", "leased_until": timezone.now()}


def set_off(model: RegisteredModel, alias: str, kind: str, is_rollback: bool) -> str:
    """Clear the way for a move that needs no more approval, and return its first status."""
    if is_rollback:
        for move in model.moves.filter(alias=alias, status__in=AliasMove.UNDER_WAY):
            _fail(move, "a rollback overtook it")
    elif kind != Kind.SHADOW and model.requirements.filter(alias=alias).exists():
        return Status.EVALUATING
    return Status.PENDING


def expire_moves() -> None:
    """Fail the moves under way that no process has held a lease on for `UNCLAIMED`.

    A gate in a pool that scales to zero also waits for as long as a worker may take to start.
    """
    overdue = timezone.now() - UNCLAIMED
    unwoken = timezone.now() - timedelta(seconds=settings.BATCHLINE_WAKE_SECONDS)
    for move in AliasMove.objects.filter(status__in=AliasMove.UNDER_WAY, leased_until__lt=overdue):
        if move.status == Status.PENDING:
            pool = move.pool
            if pool not in settings.BATCHLINE_SCALE_TO_ZERO_POOLS or move.leased_until < unwoken:
                finish_move(move, f"no worker of the pool {pool!r} took it; {how_to_start(pool)}")
        else:
            cause = why_unserved(move.pool) or "no web process ran it; start `batchline serve`"
            finish_evaluation(move, f"its evaluation could not go on: {cause}")


def lock_for_change(
    model: str, alias: str, expected: int | None = None, is_rollback: bool = False
) -> RegisteredModel:
    """Lock the model for this transaction, so that one of its aliases can change, and return it.

    Raise Conflict if a move of the alias is under way, or if the alias is not at version
    `expected`. Only another rollback is in a rollback's way.
    """
    row = find_model(model)
    RegisteredModel.lock(row.pk)
    under_way = row.moves.filter(alias=storable(alias), status__in=AliasMove.UNDER_WAY)
    if (under_way.filter(is_rollback=True) if is_rollback else under_way).exists():
        raise Conflict(f"{model}@{alias} is being moved already; wait for that to end")
    if expected is not None:
        numbers = row.aliases.filter(name=storable(alias)).values_list("version__number", flat=True)
        if (number := numbers.first() or 0) != expected:
            now = f"is at version {number}" if number else "does not exist"
            wanted = f"version {expected} was" if expected else "no such alias was"
            raise Conflict(f"{model}@{alias} {now}, where {wanted} expected")
    return row


def check_can_ask(alias: Alias, requested_by: str, **change: Any) -> None:
    """Raise unless `requested_by` may ask for approval of a move with the fields `change`.

    The requester must be a known person, and the same change must not await approval already.
    """
    if not person_of(requested_by):
        raise Forbidden(
            f"{alias} is protected, and this key has no owner to tell an approver from; "
            "use a key made with `batchline key create --owner NAME`, or in the admin"
        )
    waiting = alias.model.moves.filter(alias=alias.name, status=Status.AWAITING)
    if same := waiting.filter(**change).first():
        raise Conflict(f"move {same.pk} asks for that already, and awaits approval")


def _start(
    model: RegisteredModel,
    name: str,
    number: int,
    requested_by: str,
    reason: str,
    allow_breaking: bool,
    *,
    is_rollback: bool = False,
    kind: str = Kind.MOVE,
    details: Mapping[str, Any] | None = None,
) -> AliasMove:
    version = ready_version(model, number)
    alias = model.aliases.select_related("version").filter(name=name).first()
    current = alias.version.number if alias else None
    change: dict[str, Any] = {"kind": kind, "to_number": number, "challenger": None}
    if kind != Kind.MOVE:
        change |= {"to_number": current, "challenger": number}
    breaking, status = [], ""
    if kind != Kind.SHADOW:
        if alias and alias.pins_steps:
            # At the request, so that what is approved is what will be served.
            pin_pipeline(version)
        refused = f"{model}@{name} cannot move to version {number}"
        if cause := why_move_breaks(model.name, name, number):
            raise Conflict(f"{refused}: {cause}")
        breaking = breaking_changes(alias.version.snapshot(), version.snapshot()) if alias else []
        if breaking and not allow_breaking:
            raise Conflict(
                f"{refused}, which would break its callers: {'; '.join(breaking)}. To go ahead, "
                "say so with --allow-breaking, `allow_breaking` in the API, or the box in the admin"
            )
        if alias and (rollback_needs_approval(alias) if is_rollback else alias.protected):
            check_can_ask(alias, requested_by, **change)
            status = Status.AWAITING
    return history.add(
        model=model,
        alias=name,
        from_number=current,
        is_rollback=is_rollback,
        details=details or {},
        breaking=[storable(sentence) for sentence in breaking],
        status=status or set_off(model, name, kind, is_rollback),
        pool=version.pool,
        requested_by=requested_by,
        reason=reason,
        **change,
    )


def _switch(move: AliasMove, version: ModelVersion) -> None:
    """Point the alias at the version, and end what was decided against the one that it leaves."""
    if move.from_number == move.to_number:
        return
    _outdate_requests(move)
    running = Challenger.objects.filter(alias__model=move.model, alias__name=move.alias)
    for row in running.order_by("kind"):
        reason = f"The alias moved to version {version.number}."
        history.end_challenger(row, move.requested_by, reason)
    Alias.objects.update_or_create(model=move.model, name=move.alias, defaults={"version": version})


def _start_challenger(move: AliasMove, version: ModelVersion) -> None:
    """Start or change a canary or a shadow. One of another version ends."""
    alias = find_alias(move.model, move.alias)
    for row in alias.challengers.filter(kind=move.kind).exclude(version=version):
        history.end_challenger(row, move.requested_by, f"Version {version.number} took its place.")
    fields = {"version": version, "terms": move.details, "changed_by": move.requested_by}
    alias.challengers.update_or_create(kind=move.kind, defaults=fields | {"uid": new_uid()})


def _outdate_requests(switch: AliasMove) -> None:
    """Fail the requests that await approval, because the alias changed after they were made."""
    for move in switch.model.moves.filter(alias=switch.alias, status=Status.AWAITING):
        _fail(move, f"while it awaited approval, the alias changed: {switch.summary}")


def _fail(move: AliasMove, error: str) -> None:
    history.advance(move, Status.FAILED, error=storable(error)[:4000])
    history.notify(move)
