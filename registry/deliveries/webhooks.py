"""Manages webhooks, which tell other systems when an alias changes or a version drifts."""

from collections.abc import Mapping, Sequence

from django.db import IntegrityError, transaction

from batchline.core.errors import Conflict, NotFound
from batchline.core.names import check_name
from registry import deliveries
from registry.models import AliasMove, Webhook
from registry.models.fields import storable
from registry.queries.describe import describe_move

MAX_WEBHOOKS = 100


def add_webhook(name: str, url: str, models: Sequence[str] = (), created_by: str = "") -> Webhook:
    """Create a webhook for the events of `models`, or of all models if that is empty."""
    check_name(name, "webhook")
    names = sorted({check_name(model, "model") for model in models})
    deliveries.check_callback_url(url)
    if Webhook.objects.count() >= MAX_WEBHOOKS:
        raise Conflict(f"there are {MAX_WEBHOOKS} webhooks already; remove one")
    try:
        with transaction.atomic():
            return Webhook.objects.create(
                name=name, url=url, model_names=names, created_by=created_by
            )
    except IntegrityError:
        raise Conflict(f"a webhook named {name!r} exists") from None


def find_webhook(name: str) -> Webhook:
    webhook = Webhook.objects.filter(name=storable(name)).first()
    if webhook is None:
        raise NotFound(f"no webhook named {name[:80]!r}")
    return webhook


def announce_move(move: AliasMove) -> None:
    event, subject = f"{move.kind}.{move.status}", f"{move.model}@{move.alias}"
    announce(move.model.name, event, describe_move(move), subject)


def announce(model: str, event: str, payload: Mapping[str, object], subject: str) -> None:
    """Queue a delivery to each matching webhook. They go out only if the transaction commits."""
    for webhook in Webhook.objects.all():
        if not webhook.model_names or model in webhook.model_names:
            deliveries.send(webhook.url, event, payload, subject)
