"""Holds moves and canaries to their aliases' requirements, as a step of the control loop.

All progress is in the database, so any web process goes on where another has stopped.
"""

import logging
import time
from contextlib import suppress
from datetime import timedelta

from django.db import DatabaseError, InterfaceError
from django.db.models import F, Max
from django.utils import timezone

from batchline.core.errors import BatchlineError, RetryLater
from batchline.store.connection import REDIS_ERRORS
from inference.quality.requirements.assessments import Assessors
from inference.quality.requirements.checks import Asker, CheckData, check, why_refused
from registry.models import AliasMove, Challenger
from registry.releases import aliases, challengers
from registry.releases.history import MAX_REASON

logger = logging.getLogger(__name__)

Status = AliasMove.Status

# How long a move's evaluation may stand still, for want of a worker or a web process.
PATIENCE = timedelta(minutes=5)
_RENEWAL = timedelta(seconds=20)
_LOOK_SECONDS = 2


class Enforcer:
    """One web process's part in judging moves and canaries."""

    def __init__(self) -> None:
        self._assessors = Assessors()
        self._look_at = 0.0

    def tend(self) -> None:
        self._assessors.tend()
        judge_moves()
        if time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            look_ahead()


def judge_moves() -> None:
    """Pass on to the gate each move that meets its requirements, and fail those that do not."""
    moves = AliasMove.objects.filter(status=Status.EVALUATING).select_related("model")
    if moves.exists():
        aliases.expire_moves()
        for move in moves:
            _judge(move)


def look_ahead() -> None:
    """Start the evaluations that approvers will want, and judge canaries by newer requirements."""
    awaiting = AliasMove.objects.filter(status=Status.AWAITING, is_rollback=False)
    for move in awaiting.filter(model__requirements__alias=F("alias")).distinct():
        if move.changes_answers:
            with suppress(BatchlineError):
                _check(move)
    newer = Challenger.objects.filter(
        kind=Challenger.Kind.CANARY,
        alias__model__requirements__alias=F("alias__name"),
        alias__model__requirements__created_at__gt=F("changed_at"),
    )
    for canary in newer.annotate(since=Max("alias__model__requirements__created_at")):
        with suppress(BatchlineError):
            asker = Asker(challengers.AUTOMATIC, canary.since)
            if reason := why_refused(check(canary.version, canary.alias.name, asker)):
                challengers.dismiss(canary.uid, reason[:MAX_REASON])


def _judge(move: AliasMove) -> None:
    try:
        found = _check(move)
    except RetryLater:
        return _renew(move)
    except BatchlineError as error:
        return aliases.finish_evaluation(move, str(error))
    except (DatabaseError, InterfaceError, *REDIS_ERRORS):
        raise
    except Exception:
        # Otherwise this move would hold up all later ones.
        logger.exception("could not judge %s", move)
        return aliases.finish_evaluation(move, "an unexpected error; see the server's log")
    if found["status"] != "waiting":
        aliases.finish_evaluation(move, why_refused(found))
    elif not found["warning"] or not move.lease_owner:
        _renew(move)
    elif move.leased_until < timezone.now():
        aliases.finish_evaluation(move, f"its evaluation could not go on: {found['warning']}")


def _check(move: AliasMove) -> CheckData:
    asker = Asker(move.requested_by, move.decided_at or move.created_at)
    return check(aliases.ready_version(move.model, move.candidate), move.alias, asker)


def _renew(move: AliasMove) -> None:
    until = timezone.now() + PATIENCE
    if move.leased_until < until - _RENEWAL:
        row = AliasMove.objects.filter(pk=move.pk, status=Status.EVALUATING)
        row.update(lease_owner="web", leased_until=until)
