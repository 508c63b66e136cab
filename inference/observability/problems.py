"""Finds the problems that need a person's attention.

Nothing is stored: a problem is no longer listed once its cause is gone. A failed version, move or
delivery is listed for a day at most.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Literal, TypedDict

from django.db.models import Exists, OuterRef, Q
from django.template.defaultfilters import pluralize
from django.utils import timezone
from django.utils.text import Truncator

from inference.observability.traffic import RECENT_SECONDS, Traffic
from inference.quality.drift.watch import drifting
from registry.models import AliasMove, ModelVersion
from registry.models.delivery import Delivery

_LATELY = timedelta(days=1)
_FAILED_SHARE = 0.01
_BACKLOG_SECONDS = 10


class Problem(TypedDict):
    """Something that needs attention. `model` is null if it concerns the whole installation."""

    kind: Literal[
        "system",
        "failures",
        "refusals",
        "backlog",
        "version",
        "move",
        "canary",
        "approval",
        "deliveries",
        "drift",
    ]
    model: str | None
    message: str


def of_traffic(model: str, traffic: Traffic, oldest_seconds: float) -> Iterator[Problem]:
    """Yield a model's problems with failed items, refused requests and long waits."""
    lately = f"in the last {RECENT_SECONDS // 60} minutes"
    if (failed := traffic["failed"]) > _FAILED_SHARE * traffic["items"]:
        message = f"{failed:,} of {_many(traffic['items'], 'item')} failed {lately}"
        yield {"kind": "failures", "model": model, "message": message}
    if refused := traffic["refused"]:
        message = f"{_many(refused, 'request')} had to be refused {lately}"
        yield {"kind": "refusals", "model": model, "message": message}
    if oldest_seconds > _BACKLOG_SECONDS:
        message = f"a caller has been waiting for {oldest_seconds:,.0f} s"
        yield {"kind": "backlog", "model": model, "message": message}


def of_releases() -> Iterator[Problem]:
    """Yield moves that await approval, failed moves and versions, and rolled-back canaries.

    A failure counts only if it is the model's latest version or the alias's latest move.
    """
    since = timezone.now() - _LATELY
    later_moves = AliasMove.objects.filter(
        model=OuterRef("model"), alias=OuterRef("alias"), pk__gt=OuterRef("pk")
    )
    went_wrong = Q(status=AliasMove.Status.FAILED) | Q(kind=AliasMove.Kind.CANARY_ROLLBACK)
    moves = AliasMove.objects.select_related("model").filter(
        Q(status=AliasMove.Status.AWAITING)
        | went_wrong & Q(~Exists(later_moves), created_at__gt=since)
    )
    for move in moves.order_by("-pk"):
        model, alias = move.model.name, move.alias
        if move.status == AliasMove.Status.AWAITING:
            message = f"{move.requested_by} awaits approval to change {alias}: {move.summary}"
            yield {"kind": "approval", "model": model, "message": message}
        elif move.status == AliasMove.Status.FAILED:
            message = f"{alias} {move.refusal}: {_brief(move.error)}"
            yield {"kind": "move", "model": model, "message": message}
        else:
            what = f"version {move.challenger}, the canary of {alias}"
            message = f"{what}, was rolled back: {_brief(move.reason)}"
            yield {"kind": "canary", "model": model, "message": message}

    later = ModelVersion.objects.filter(model=OuterRef("model"), number__gt=OuterRef("number"))
    failed = ModelVersion.objects.filter(
        ~Exists(later), status=ModelVersion.Status.FAILED, created_at__gt=since
    )
    for model, number, error in failed.order_by("-pk").values_list(
        "model__name", "number", "error"
    ):
        message = f"version {number} failed: {_brief(error)}"
        yield {"kind": "version", "model": model, "message": message}


def of_drift() -> Iterator[Problem]:
    """Yield each version that had drifted at its last check."""
    for model, message in drifting():
        yield {"kind": "drift", "model": model, "message": message}


def of_deliveries() -> Iterator[Problem]:
    """Yield one problem if any callback or webhook of the last day could not be delivered."""
    since = timezone.now() - _LATELY
    if count := Delivery.objects.filter(status="failed", created_at__gt=since).count():
        message = f"{_many(count, 'callback')} or webhook{pluralize(count)} could not be delivered"
        yield {"kind": "deliveries", "model": None, "message": message}


def _many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{pluralize(count)}"


def _brief(text: str) -> str:
    return Truncator(text.partition("\n")[0]).chars(200)
