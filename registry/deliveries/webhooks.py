"""Manages webhooks, which tell other systems when an alias changes or a version drifts."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from django.db import IntegrityError, transaction
from django.utils import timezone

from batchline.core.errors import BadRequest, Conflict, NotFound
from batchline.core.names import check_name
from registry import deliveries
from registry.auth.keys import DEFAULT_GRACE_HOURS, MAX_GRACE_HOURS
from registry.deliveries.signing import new_secret
from registry.models import AliasMove, Webhook
from registry.models.fields import storable
from registry.queries.describe import describe_move

MAX_WEBHOOKS = 100
# Each adds a signature to a header of every message.
MAX_OLD_SECRETS = 10


def add_webhook(name: str, url: str, models: Sequence[str] = (), created_by: str = "") -> Webhook:
    """Create a webhook with a secret of its own, for the events of `models`, or else of all."""
    check_name(name, "webhook")
    names = sorted({check_name(model, "model") for model in models})
    deliveries.check_callback_url(url)
    if Webhook.objects.count() >= MAX_WEBHOOKS:
        raise Conflict(f"there are {MAX_WEBHOOKS} webhooks already; remove one")
    try:
        with transaction.atomic():
            return Webhook.objects.create(
                name=name,
                url=url,
                model_names=names,
                secret=new_secret(),
                own_secret=True,
                created_by=created_by,
            )
    except IntegrityError:
        raise Conflict(f"a webhook named {name!r} exists") from None


def find_webhook(name: str) -> Webhook:
    webhook = Webhook.objects.filter(name=storable(name)).first()
    if webhook is None:
        raise NotFound(f"no webhook named {name[:80]!r}")
    return webhook


@transaction.atomic
def rotate_webhook(name: str, grace_hours: int = DEFAULT_GRACE_HOURS) -> Webhook:
    """Give a webhook a new secret. Earlier ones also sign, for at most `grace_hours` from now."""
    if not 0 <= grace_hours <= MAX_GRACE_HOURS:
        raise BadRequest(f"expected 0 to {MAX_GRACE_HOURS}", "grace_hours")
    list(Webhook.objects.select_for_update().filter(name=storable(name)))
    webhook, now = find_webhook(name), timezone.now()
    until = now + timedelta(hours=grace_hours)
    webhook.old_secrets.filter(valid_until__gt=until).update(valid_until=until)
    webhook.old_secrets.create(secret=webhook.secret, valid_until=until)
    webhook.old_secrets.filter(valid_until__lte=now).delete()
    if webhook.old_secrets.count() > MAX_OLD_SECRETS:
        raise Conflict(f"{MAX_OLD_SECRETS} old secrets still sign; a grace of 0 ends them")
    webhook.secret, webhook.own_secret = new_secret(), True
    webhook.save(update_fields=["secret", "own_secret"])
    return webhook


def announce_move(move: AliasMove) -> None:
    event, subject = f"{move.kind}.{move.status}", f"{move.model}@{move.alias}"
    announce(move.model.name, event, describe_move(move), subject)


def announce(model: str, event: str, payload: Mapping[str, object], subject: str) -> None:
    """Queue a delivery to each matching webhook. They go out only if the transaction commits."""
    for webhook in Webhook.objects.all():
        if not webhook.model_names or model in webhook.model_names:
            deliveries.send(webhook.url, event, payload, subject, webhook=webhook)
