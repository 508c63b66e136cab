"""Protects aliases, and approves, rejects or withdraws requests to change them.

The caller must check the permission to approve. This module checks only that the approver is a
second person.
"""

from django.db import transaction
from django.utils import timezone

from batchline.core.errors import Conflict, Forbidden
from registry.auth.people import person_of
from registry.models import AliasMove, RegisteredModel
from registry.releases import aliases, history
from registry.versions.pipelines import pin_pipeline

Kind, Status = AliasMove.Kind, AliasMove.Status


def protect(model: str, alias: str, by: str, reason: str = "") -> AliasMove:
    """Protect an alias. This takes effect immediately, without approval."""
    aliases.expire_moves()
    with transaction.atomic():
        row = aliases.find_alias(aliases.lock_for_change(model, alias), alias)
        if row.protected:
            raise Conflict(f"{row} is protected already")
        row.protected = True
        row.save(update_fields=["protected"])
        return history.record(row, by=by, reason=reason, kind=Kind.PROTECT)


def pin_steps(model: str, alias: str, by: str, reason: str = "") -> AliasMove:
    """Make a protected alias serve only pipelines whose steps are pinned.

    This takes effect immediately, without approval, and lasts as long as the protection.
    """
    aliases.expire_moves()
    with transaction.atomic():
        row = aliases.find_alias(aliases.lock_for_change(model, alias), alias)
        if not row.protected:
            raise Conflict(f"{row} is not protected; protect it first")
        if row.pins_steps:
            raise Conflict(f"{row} pins its steps already")
        for version in aliases.versions_in_reach(row):
            pin_pipeline(version)
        row.pins_steps = True
        row.save(update_fields=["pins_steps"])
        return history.record(row, by=by, reason=reason, kind=Kind.PIN)


def request_unprotect(model: str, alias: str, by: str, reason: str = "") -> AliasMove:
    """Ask to lift an alias's protection, which stays until a second person approves."""
    aliases.expire_moves()
    with transaction.atomic():
        row = aliases.find_alias(aliases.lock_for_change(model, alias), alias)
        if not row.protected:
            raise Conflict(f"{row} is not protected")
        aliases.check_can_ask(row, by, kind=Kind.UNPROTECT)
        return history.record(
            row, by=by, reason=reason, kind=Kind.UNPROTECT, status=Status.AWAITING
        )


def approve(move: AliasMove, by: str, comment: str = "") -> AliasMove:
    """Approve a request and start its gate. `aliases.wait_for_move` waits for the outcome.

    A request to lift protection or to remove a requirement has no gate, and is done immediately.
    """
    aliases.expire_moves()
    with transaction.atomic():
        _expect(move, Status.AWAITING)
        if cause := why_not_approver(move, by):
            raise Forbidden(cause)
        model = aliases.lock_for_change(move.model.name, move.alias, is_rollback=move.is_rollback)
        if move.kind == Kind.UNPROTECT:
            model.aliases.filter(name=move.alias).update(protected=False, pins_steps=False)
            return _decide(move, Status.DONE, by, comment)
        if move.kind == Kind.UNREQUIRE:
            model.requirements.filter(pk=move.details["id"]).delete()
            return _decide(move, Status.DONE, by, comment)
        status = aliases.set_off(model, move.alias, move.kind, move.is_rollback)
        return _decide(move, status, by, comment, **aliases.gate_fields(move))


@transaction.atomic
def reject(move: AliasMove, by: str, comment: str = "") -> AliasMove:
    _expect(move, Status.AWAITING)
    return _decide(move, Status.REJECTED, by, comment)


@transaction.atomic
def withdraw(move: AliasMove, by: str, comment: str = "") -> AliasMove:
    """Withdraw the caller's own request, at any time before the alias switches."""
    _expect(move, *AliasMove.OPEN)
    if not is_requester(move, by):
        raise Forbidden(f"only {move.requested_by}, who asked for it, can withdraw move {move.pk}")
    if move.decided_by:
        # The approval stays on record, and this comment follows its own.
        both = f"{move.comment}\n{history.check_reason(comment, 'comment')}".strip()
        history.advance(move, Status.WITHDRAWN, comment=both)
        history.notify(move)
        return move
    return _decide(move, Status.WITHDRAWN, by, comment)


VERDICTS = {"approve": approve, "reject": reject, "withdraw": withdraw}


def is_requester(move: AliasMove, who: str) -> bool:
    return person_of(who) == move.requester if move.requester else who == move.requested_by


def why_not_approver(move: AliasMove, who: str) -> str:
    """Return why `who` may not approve this move, or "" if they may."""
    if not person_of(who):
        return "this key has no owner, so it cannot stand for a second person"
    if is_requester(move, who):
        return f"{move.requester} asked for move {move.pk}, so someone else must approve it"
    return ""


def _expect(move: AliasMove, *statuses: str) -> None:
    RegisteredModel.lock(move.model_id)
    try:
        move.refresh_from_db()
    except AliasMove.DoesNotExist:
        raise Conflict("the model was deleted") from None
    if move.status not in statuses:
        cause = f": {move.cause}" if move.cause else ""
        raise Conflict(f"move {move.pk} is {move.status}, not {' or '.join(statuses)}{cause}")


def _decide(move: AliasMove, status: str, by: str, comment: str, **fields: object) -> AliasMove:
    comment = history.check_reason(comment, "comment")
    history.advance(
        move, status, decided_by=by, decided_at=timezone.now(), comment=comment, **fields
    )
    history.notify(move)
    return move
