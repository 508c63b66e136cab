"""Signs deliveries by the Standard Webhooks convention, so that its libraries can verify them."""

import hmac
from base64 import b64encode

from django.conf import settings
from django.utils.crypto import salted_hmac


def secret() -> str:
    """Return the secret that a receiver needs in order to verify a message."""
    return f"whsec_{b64encode(_keys()[0]).decode()}"


def signed_headers(message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    """Return a message's `webhook-*` headers, with one signature for each signing key."""
    content = f"{message_id}.{timestamp}.".encode() + body
    digests = [b64encode(hmac.digest(key, content, "sha256")).decode() for key in _keys()]
    return {
        "webhook-id": message_id,
        "webhook-timestamp": str(timestamp),
        "webhook-signature": " ".join(f"v1,{digest}" for digest in digests),
    }


def _keys() -> list[bytes]:
    """Return the configured signing keys or, without any, one derived from the secret key."""
    given: list[bytes] = settings.BATCHLINE_CALLBACK_SECRETS
    return given or [salted_hmac("batchline.deliveries", "secret", algorithm="sha256").digest()]
