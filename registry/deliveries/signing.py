"""Signs deliveries by the Standard Webhooks convention, so that its libraries can verify them.

A webhook's messages are signed with its own secret, and callbacks with the installation's.
"""

import hmac
from base64 import b64decode, b64encode
from secrets import token_bytes

from django.conf import settings
from django.utils.crypto import salted_hmac

from registry.models import Delivery, OldWebhookSecret, Webhook

_MARK = "whsec_"


def secret() -> str:
    """Return the installation's secret, with which a receiver verifies a callback."""
    return _encode(_installation_keys()[0])


def new_secret() -> str:
    return _encode(token_bytes(32))


def keep_shared_secrets() -> None:
    """Copy the installation's secrets to webhooks that have none, which then outlast a change."""
    shared = " ".join(map(_encode, _installation_keys()))
    Webhook.objects.filter(secret="").update(secret=shared)
    OldWebhookSecret.objects.filter(secret="").update(secret=shared)


def keys_of(delivery: Delivery) -> list[bytes]:
    """Return the keys that sign a delivery now, or none if its webhook was removed."""
    if delivery.webhook_id is None:
        return _installation_keys()
    webhook = Webhook.objects.filter(pk=delivery.webhook_id).first()
    stored = [webhook.secret, *(old.secret for old in webhook.valid_old_secrets)] if webhook else []
    return [key for text in stored for key in _decode(text)]


def signed_headers(
    keys: list[bytes], message_id: str, timestamp: int, body: bytes
) -> dict[str, str]:
    """Return a message's `webhook-*` headers, with one signature for each key."""
    content = f"{message_id}.{timestamp}.".encode() + body
    digests = [b64encode(hmac.digest(key, content, "sha256")).decode() for key in keys]
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": " ".join(f"v1,{digest}" for digest in digests),
    }


def _encode(key: bytes) -> str:
    return _MARK + b64encode(key).decode()


def _decode(stored: str) -> list[bytes]:
    return [b64decode(text.removeprefix(_MARK)) for text in stored.split()] or _installation_keys()


def _installation_keys() -> list[bytes]:
    """Return the configured signing keys or, without any, one derived from the secret key."""
    given: list[bytes] = settings.BATCHLINE_CALLBACK_SECRETS
    return given or [salted_hmac("batchline.deliveries", "secret", algorithm="sha256").digest()]
