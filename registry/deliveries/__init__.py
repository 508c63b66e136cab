"""Queues callbacks and webhooks.

`send` writes a Delivery row, and the `DeliverySender` of any web process then posts it.
"""

import json
from collections.abc import Mapping
from datetime import timedelta

import msgspec
from django.conf import settings
from django.utils import timezone

from batchline.core.errors import BadRequest, Conflict, Forbidden
from batchline.core.urls import check_url
from registry.models.delivery import MAX_URL_LENGTH, Delivery
from registry.models.fields import new_uid, storable
from registry.models.webhook import Webhook

KEPT = timedelta(days=7)
_PRUNED_AT_ONCE = 500


def check_callback_url(url: str) -> None:
    """Raise unless `url` is valid and BATCHLINE_CALLBACK_URLS allows it."""
    # Workers and commands import this package, and most never need it.
    import httpx

    if len(url) > MAX_URL_LENGTH:
        raise BadRequest(f"the URL is longer than {MAX_URL_LENGTH} characters")
    check_url(url, settings.BATCHLINE_CALLBACK_URLS, "BATCHLINE_CALLBACK_URLS")
    try:
        httpx.URL(url)
    except httpx.InvalidURL as error:
        raise Forbidden(f"this server cannot call {url[:200]!r}: {error}") from None


def send(
    url: str,
    event: str,
    payload: Mapping[str, object],
    subject: str,
    *,
    uid: str = "",
    webhook: Webhook | None = None,
) -> Delivery:
    """Queue `{"type": event, "timestamp", "data": payload}` to be POSTed to `url`, at least once.

    This only writes a row, so inside a transaction the message goes out only if that commits. A URL
    that is no longer allowed raises nothing here: its delivery fails, and says why. `subject` is
    the text that people search for, such as `job 12ab`. Calls with the same `uid` make one
    delivery. It is signed with the secret of `webhook`, or else with the installation's.
    """
    message = {"type": event, "timestamp": timezone.now(), "data": payload}
    fields = {
        "url": url,
        "origin": "/".join(url.partition("?")[0].split("/")[:3]).lower(),
        "webhook": webhook,
        "event": event,
        "subject": storable(subject)[:200],
        # As ASCII, which every database stores whatever the payload's text holds.
        "body": json.dumps(msgspec.to_builtins(message), separators=(",", ":")),
    }
    return Delivery.objects.get_or_create(uid=uid or new_uid(), defaults=fields)[0]


def send_again(delivery: Delivery) -> None:
    """Restart the attempts of a delivery that has ended, with the same id and body."""
    check_callback_url(delivery.url)
    ended = Delivery.objects.filter(pk=delivery.pk).exclude(status=Delivery.Status.PENDING)
    if not ended.update(status=Delivery.Status.PENDING, tries=0, due_at=timezone.now()):
        raise Conflict("this delivery is still being tried")
    delivery.refresh_from_db()


def prune() -> bool:
    """Delete a batch of deliveries that ended over `KEPT` ago. Return whether more may remain."""
    old = Delivery.objects.filter(
        status__in=[Delivery.Status.DONE, Delivery.Status.FAILED],
        due_at__lt=timezone.now() - KEPT,
    )
    some = list(old.values_list("pk", flat=True)[:_PRUNED_AT_ONCE])
    old.filter(pk__in=some).delete()
    return len(some) == _PRUNED_AT_ONCE
