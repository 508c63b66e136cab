"""Making, revoking and recognising API keys."""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.utils import timezone
from django.utils.crypto import salted_hmac

from batchline.core.errors import BadRequest, Conflict, Forbidden, NotFound, Unauthenticated
from batchline.core.names import check_name
from registry.changes import announce_change
from registry.models import ApiKey

_TOKEN = re.compile(r"bl_([0-9a-f]{12})_[0-9a-f]{48}")


@dataclass(frozen=True, slots=True)
class Caller:
    """A frozen view of a key that is not revoked. `id` is the key's prefix."""

    id: str
    name: str
    scope: str
    models: frozenset[str]
    rate: int | None = None
    expires_at: float | None = None
    may_trust_code: bool = False

    def may_use(self, model: str) -> bool:
        return not self.models or model in self.models

    def check_model(self, model: str) -> None:
        if not self.may_use(model):
            raise Forbidden(f"this key may not use the model {model[:80]!r}")

    def check_current(self) -> None:
        if self.expires_at is not None and self.expires_at <= time.time():
            raise Unauthenticated("this API key has expired")


def create_key(
    name: str,
    *,
    scope: str = ApiKey.Scope.PREDICT,
    models: Sequence[str] = (),
    signing: bool = False,
    may_trust_code: bool = False,
    rate: int | None = None,
    expires_at: datetime | None = None,
) -> tuple[ApiKey, str]:
    """The new row, and the key itself, which cannot be shown again."""
    if signing and (len(models) != 1 or scope != ApiKey.Scope.PREDICT):
        raise BadRequest("a signing key needs the scope predict and exactly one model")
    prefix = secrets.token_hex(6)
    token = _signing_token(prefix) if signing else f"bl_{prefix}_{secrets.token_hex(24)}"
    key = ApiKey(
        name=name,
        prefix=prefix,
        digest=_digest(token),
        scope=scope,
        model_names=sorted({check_name(model, "model") for model in models}),
        signing=signing,
        may_trust_code=may_trust_code,
        rate=rate,
        expires_at=expires_at,
    )
    try:
        key.clean_fields()
        with transaction.atomic():
            key.save()
    except ValidationError as error:
        field, messages = next(iter(error.message_dict.items()))
        raise BadRequest(messages[0], field) from error
    except IntegrityError as error:
        raise Conflict(f"a key named {name!r} exists; revoke it or choose another name") from error
    return key, token


def revoke_key(name: str) -> None:
    if not ApiKey.objects.filter(name=name, revoked_at=None).update(revoked_at=timezone.now()):
        raise NotFound(f"no key named {name!r} is in use")
    announce_change()


def bearer_token(header: str) -> str:
    """The key in an Authorization header."""
    scheme, _, token = header.strip().partition(" ")
    if scheme.lower() != "bearer" or not token:
        raise Unauthenticated("send an API key as the header `Authorization: Bearer KEY`")
    return token.strip()


def find_caller(token: str) -> Caller:
    """One query at most. Raises Unauthenticated."""
    match = _TOKEN.fullmatch(token)
    key = ApiKey.objects.filter(prefix=match[1], revoked_at=None).first() if match else None
    if key is None or not hmac.compare_digest(key.digest, _digest(token)):
        raise Unauthenticated("this API key is unknown or revoked")
    now = timezone.now()
    if key.last_used_at is None or now - key.last_used_at > timedelta(minutes=1):
        ApiKey.objects.filter(pk=key.pk).update(last_used_at=now)
    return Caller(
        id=key.prefix,
        name=key.name,
        scope=key.scope,
        models=frozenset(key.model_names),
        rate=key.rate,
        expires_at=key.expires_at.timestamp() if key.expires_at else None,
        may_trust_code=key.may_trust_code,
    )


def signing_tokens(model: str) -> list[str]:
    """The tokens that may have signed a request for this model."""
    keys = ApiKey.objects.filter(signing=True, revoked_at=None)
    return [_signing_token(key.prefix) for key in keys if model in key.model_names]


def _signing_token(prefix: str) -> str:
    # Checking a signature takes the token itself, so it is derived from the server's secret.
    secret = salted_hmac("batchline.signing-key", prefix, algorithm="sha256").hexdigest()
    return f"bl_{prefix}_{secret[:48]}"


def _digest(token: str) -> str:
    # A token holds 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()
