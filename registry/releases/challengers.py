"""Starts, changes and ends an alias's challengers: its canary and its shadow."""

import logging
from typing import Any

from django.db import transaction
from msgspec.structs import asdict

from batchline.core.config.options import parse_options
from batchline.core.errors import Conflict, NotFound
from batchline.core.releases.policies import POLICIES
from registry.models import AliasMove, Challenger, RegisteredModel
from registry.releases import aliases, history
from registry.versions.resolve import find_model

logger = logging.getLogger(__name__)

# Who the history names when a challenger is dismissed.
AUTOMATIC = "batchline"
_DISMISSALS = {"canary": AliasMove.Kind.CANARY_ROLLBACK, "shadow": AliasMove.Kind.SHADOW_END}


@transaction.atomic
def request_challenger(
    model: str,
    alias: str,
    kind: str,
    requested_by: str,
    *,
    version: int,
    reason: str = "",
    allow_breaking: bool = False,
    **policy: Any,
) -> AliasMove:
    """Request a canary or a shadow, which starts its gate or waits for approval.

    `policy` holds its options. A running challenger of the same kind goes on until this move is
    done.
    """
    move = aliases.request_trial(
        model,
        alias,
        kind=kind,
        challenger=version,
        requested_by=requested_by,
        details=asdict(parse_options(policy, POLICIES[kind])),
        reason=reason,
        allow_breaking=allow_breaking,
    )
    if move.to_number == version:
        raise Conflict(f"{model}@{alias} is at version {version}; its {kind} must be another")
    return move


def find_challenger(model: str, alias: str, kind: str) -> Challenger:
    row = aliases.find_alias(find_model(model), alias).challengers.filter(kind=kind).first()
    if row is None:
        raise NotFound(f"{model}@{alias} has no {kind}")
    return row


@transaction.atomic
def stop_challenger(model: str, alias: str, kind: str, requested_by: str, reason: str = "") -> None:
    """Stop a canary or a shadow immediately, without approval.

    The champion then answers the requests that a canary did.
    """
    RegisteredModel.lock(find_model(model).pk)
    history.end_challenger(find_challenger(model, alias, kind), requested_by, reason)


@transaction.atomic
def dismiss(uid: str, reason: str) -> bool:
    """End a challenger that has failed, and record the reason in the alias's history.

    Return False if it has already ended or changed, for example because another process dismissed
    it first.
    """
    rows = Challenger.objects.filter(uid=uid)
    if model := rows.values_list("alias__model", flat=True).first():
        RegisteredModel.lock(model)
    if row := rows.first():
        history.end_challenger(row, AUTOMATIC, reason, _DISMISSALS[row.kind])
        logger.warning("%s has ended: %s", row, reason, extra={"version": str(row.version)})
    return row is not None
