"""Creates, rotates, revokes and authenticates API keys."""

import hashlib
import hmac
import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from django.core.exceptions import ValidationError
from django.db import DatabaseError, IntegrityError, transaction
from django.utils import timezone
from django.utils.crypto import salted_hmac

from batchline.core.errors import BadRequest, Conflict, Forbidden, NotFound, Unauthenticated
from batchline.core.names import check_name
from registry.auth.sso.accounts import check_owner_is_present
from registry.models import ApiKey, OldSecret
from registry.models.fields import storable
from registry.teams.reach import EVERYTHING, Reach, reach_of
from registry.teams.teams import find_team

_TOKEN = re.compile(r"bl_([0-9a-f]{12})_[0-9a-f]{48}")
_UNKNOWN = "this API key is unknown or revoked; `batchline key create` makes one"
DEFAULT_GRACE_HOURS = 24
MAX_GRACE_HOURS = 24 * 365


@dataclass(frozen=True, slots=True)
class Caller:
    """An authenticated caller: a frozen copy of its API key. `id` is the key's prefix."""

    id: str
    name: str
    scope: str
    reach: Reach
    rate: int | None = None
    expires_at: float | None = None
    may_trust_code: bool = False
    may_approve: bool = False
    owner: str = ""
    may_read_log: bool = False
    # The name of the key's team. Empty if it has none.
    team: str = ""

    @property
    def models(self) -> frozenset[str]:
        """The names that the key is limited to, if any. Use `reach` to filter by."""
        return self.reach.models

    def may_use(self, model: str) -> bool:
        return self.reach.may_use(model)

    def check_model(self, model: str) -> None:
        """Raise Forbidden unless this key may use the model."""
        self.reach.check_model(model)

    def check_current(self) -> None:
        """Raise Unauthenticated if this key has expired."""
        if self.expires_at is not None and self.expires_at <= time.time():
            raise Unauthenticated("this API key has expired")

    def oversees(self, key: ApiKey) -> bool:
        """Return whether `key` is within this key's teams and models."""
        within = not self.models or (bool(key.model_names) and self.models >= set(key.model_names))
        return within and self.reach.covers_key(key)

    def check_not_wider(self, key: ApiKey) -> None:
        """Raise Forbidden if `key` has a right that this key lacks, or a looser limit."""
        ends = key.expires_at.timestamp() if key.expires_at else math.inf
        if not self.reach.covers_key(key):
            limit = f"the team {self.team}" if self.team else "no team"
        elif not self.oversees(key):
            limit = f"models among {', '.join(sorted(self.models))}"
        elif key.may_trust_code and not self.may_trust_code:
            limit = "no trust in code"
        elif key.may_approve and not self.may_approve:
            limit = "no right to approve"
        elif key.may_read_log and not self.may_read_log:
            limit = "no right to read the prediction log"
        elif self.rate is not None and (key.rate or math.inf) > self.rate:
            limit = f"a rate of at most {self.rate}"
        elif self.expires_at is not None and ends > self.expires_at:
            limit = (
                f"an expiry by {datetime.fromtimestamp(self.expires_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
            )
        else:
            return
        raise Forbidden(f"a key cannot grant more than it has: give {key.name!r} {limit}")


def create_key(
    name: str,
    *,
    scope: str = ApiKey.Scope.PREDICT,
    models: Sequence[str] = (),
    signing: bool = False,
    may_trust_code: bool = False,
    rate: int | None = None,
    expires_at: datetime | None = None,
    by: Caller | None = None,
    may_approve: bool = False,
    may_read_log: bool = False,
    owner: str = "",
    team: str | None = None,
    all_teams: bool = False,
) -> tuple[ApiKey, str]:
    """Create a key, and return its row and its secret token, which cannot be shown again.

    A key that is created `by` another key has the same owner, and no wider rights. Unless it is
    given a `team`, it has that key's.
    """
    prefix = secrets.token_hex(6)
    token = _new_token(prefix, signing)
    team = team or (by.team if by and not all_teams else "")
    key = ApiKey(
        name=name,
        prefix=prefix,
        digest=_digest(token),
        scope=scope,
        model_names=models,
        signing=signing,
        may_trust_code=may_trust_code,
        may_approve=may_approve,
        may_read_log=may_read_log,
        owner=by.owner if by else owner,
        rate=rate,
        expires_at=expires_at,
        team=find_team(team, by.reach if by else EVERYTHING) if team else None,
        all_teams=all_teams,
    )
    _check(key, by)
    if name.endswith("/rotate"):
        raise BadRequest("cannot end in /rotate, which is a route of the API", "name")
    try:
        with transaction.atomic():
            key.save()
    except IntegrityError as error:
        raise Conflict(f"a key named {name!r} exists; revoke it or choose another name") from error
    return key, token


@transaction.atomic
def edit_key(key: ApiKey, changes: Mapping[str, Any], by: Caller | None = None) -> ApiKey:
    """Change the limits that `changes` names, and keep the others as they are stored now."""
    key.refresh_from_db(from_queryset=ApiKey.objects.select_for_update())
    key.model_names = changes.get("models", key.model_names)
    key.rate = changes.get("rate", key.rate)
    key.expires_at = changes.get("expires_at", key.expires_at)
    if "team" in changes:
        team, reach = changes["team"], by.reach if by else EVERYTHING
        key.team = find_team(team, reach) if team else None
        key.all_teams = key.all_teams and not team
    if "all_teams" in changes:
        key.all_teams = changes["all_teams"]
        key.team = None if key.all_teams and "team" not in changes else key.team
    _check(key, by)
    key.save(update_fields=["model_names", "rate", "expires_at", "team", "all_teams"])
    return key


@transaction.atomic
def rotate_key(key: ApiKey, grace_hours: int = DEFAULT_GRACE_HOURS) -> tuple[ApiKey, str]:
    """Give the key a new secret, and return its row and the new token.

    Earlier secrets stay valid for at most `grace_hours` from now.
    """
    if not 0 <= grace_hours <= MAX_GRACE_HOURS:
        raise BadRequest(f"expected 0 to {MAX_GRACE_HOURS}", "grace_hours")
    key = ApiKey.objects.select_for_update().get(pk=key.pk)
    if key.status != "active":
        remedy = "" if key.revoked_at else "; give it a later expiry first"
        raise Conflict(f"the key {key.name!r} is {key.status}{remedy}")
    now = timezone.now()
    until = now + timedelta(hours=grace_hours)
    key.old_secrets.filter(valid_until__gt=until).update(valid_until=until)
    key.old_secrets.create(
        digest=key.digest, salt=key.salt, valid_until=until, last_used_at=key.last_used_at
    )
    key.old_secrets.filter(valid_until__lte=now).delete()
    key.salt = secrets.token_hex(16)
    token = _new_token(key.prefix, key.signing, key.salt)
    key.digest = _digest(token)
    key.save(update_fields=["digest", "salt"])
    return key, token


def check_may_hold(key: ApiKey, person: str) -> None:
    """Raise Forbidden if `key` is another person's manage key.

    Whoever rotates a key gets its secret, and could then move and approve in its owner's name.
    """
    if key.scope == ApiKey.Scope.MANAGE and key.owner.casefold() != person.casefold():
        raise Forbidden("only its owner may rotate a manage key, except on the server itself")


def find_key(name: str) -> ApiKey:
    """Return the unrevoked key of this name, or raise NotFound."""
    key = ApiKey.objects.filter(name=storable(name), revoked_at=None).first()
    if key is None:
        raise NotFound(f"no key named {name[:100]!r} is in use")
    return key


def revoke_key(name: str) -> None:
    find_key(name).revoke()


def bearer_token(header: str) -> str:
    """Return the token in an Authorization header, or raise Unauthenticated."""
    scheme, _, token = header.strip().partition(" ")
    if scheme.lower() != "bearer" or not token:
        raise Unauthenticated("send an API key as the header `Authorization: Bearer KEY`")
    return token.strip()


def find_caller(token: str) -> Caller:
    """Return the caller that a token belongs to, or raise Unauthenticated.

    Expiry is left to `Caller.check_current`. With an old secret, the caller expires no later than
    that secret does.
    """
    match = _TOKEN.fullmatch(token)
    in_use = ApiKey.objects.select_related("team").filter(revoked_at=None)
    key = in_use.filter(prefix=match[1]).first() if match else None
    if key is None:
        raise Unauthenticated(_UNKNOWN)
    expires_at = key.expires_at
    if not hmac.compare_digest(key.digest, digest := _digest(token)):
        matching = (old for old in key.valid_old_secrets if hmac.compare_digest(old.digest, digest))
        if (old := next(matching, None)) is None:
            raise Unauthenticated(_UNKNOWN)
        expires_at = min(expires_at or old.valid_until, old.valid_until)
        _note_use(old)
    check_owner_is_present(key)
    _note_use(key)
    return Caller(
        id=key.prefix,
        name=key.name,
        scope=key.scope,
        reach=reach_of(key),
        rate=key.rate,
        expires_at=expires_at.timestamp() if expires_at else None,
        may_trust_code=key.may_trust_code,
        may_approve=key.may_approve,
        owner=key.owner,
        may_read_log=key.may_read_log,
        team=key.team.name if key.team else "",
    )


def signing_tokens(model: str) -> list[str]:
    """Return the tokens that may have signed a request for this model."""
    keys = ApiKey.objects.filter(signing=True, revoked_at=None)
    return [
        _signing_token(key.prefix, salt)
        for key in keys
        if model in key.model_names
        for salt in (key.salt, *(old.salt for old in key.valid_old_secrets))
    ]


def _note_use(row: ApiKey | OldSecret) -> None:
    now = timezone.now()
    if row.last_used_at is None or now - row.last_used_at > timedelta(minutes=1):
        # A database that can be read but not written, as in a failover, must not refuse the key.
        with suppress(DatabaseError):
            type(row).objects.filter(pk=row.pk).update(last_used_at=now)


def _check(key: ApiKey, by: Caller | None) -> None:
    key.model_names = sorted({check_name(model, "model") for model in key.model_names})
    # A name is the end of the key's route.
    if not key.name.isprintable() or key.name != key.name.strip(" ./"):
        raise BadRequest("use printable text with no space, '.' or '/' at either end", "name")
    try:
        key.clean_fields()
    except ValidationError as error:
        field, messages = next(iter(error.message_dict.items()))
        raise BadRequest(messages[0], field) from error
    if key.expires_at and not 1970 < key.expires_at.year < 9999:
        raise BadRequest("expected a year between 1971 and 9998", "expires_at")
    if key.signing and (len(key.model_names) != 1 or key.scope != ApiKey.Scope.PREDICT):
        raise BadRequest("a signing key needs the scope predict and exactly one model")
    if key.team and key.all_teams:
        raise BadRequest("a key has one team or all teams, not both", "team")
    if key.may_trust_code and key.scope != ApiKey.Scope.MANAGE:
        raise BadRequest("only a key with the scope manage can trust code")
    if key.may_read_log and key.scope != ApiKey.Scope.MANAGE:
        raise BadRequest("only a key with the scope manage can read the prediction log")
    if not key.owner.isprintable() or key.owner != key.owner.strip():
        raise BadRequest("use printable text with no space at either end", "owner")
    if by:
        by.check_not_wider(key)
    if key.may_approve and (key.scope != ApiKey.Scope.MANAGE or not key.owner):
        raise BadRequest("only a key with the scope manage and an owner can approve")


def _new_token(prefix: str, signing: bool, salt: str = "") -> str:
    return _signing_token(prefix, salt) if signing else f"bl_{prefix}_{secrets.token_hex(24)}"


def _signing_token(prefix: str, salt: str) -> str:
    # Checking a signature takes the token itself, so it is derived from the server's secret.
    secret = salted_hmac("batchline.signing-key", prefix + salt, algorithm="sha256").hexdigest()
    return f"bl_{prefix}_{secret[:48]}"


def _digest(token: str) -> str:
    # A token holds 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(token.encode()).hexdigest()
