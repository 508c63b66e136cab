"""/api/v1/keys"""

from typing import Literal

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import Options
from batchline.core.errors import Forbidden
from registry.api.base import ManagementView, Moment, Names
from registry.api.contract import Page, declare
from registry.auth import keys
from registry.models import ApiKey
from registry.queries import listing
from registry.queries.describe import KeyData, NewKeyData, describe_key, describe_new_key


class NewKey(Options, frozen=True):
    name: str
    scope: Literal["predict", "manage"] = "predict"
    models: Names = ()
    signing: bool = False
    may_trust_code: bool = False
    may_approve: bool = False
    rate: int | None = None
    expires_at: Moment | None = None


class KeyChanges(Options, frozen=True):
    models: Names | UnsetType = UNSET
    rate: int | UnsetType | None = UNSET
    expires_at: Moment | UnsetType | None = UNSET


class Rotation(Options, frozen=True):
    grace_hours: int = keys.DEFAULT_GRACE_HOURS


class Keys(ManagementView):
    @declare(Page[KeyData], query={"revoked": bool})
    def get(self, request: Request) -> Response:
        """List the keys in use, or the revoked ones."""
        revoked = request.query_params.get("revoked") in ("true", "1")
        rows = listing.keys(revoked)
        return self.page([key for key in rows if self.caller.oversees(key)], describe_key)

    @declare({201: NewKeyData}, body=NewKey)
    def post(self, request: Request) -> Response:
        """Make a key. Only this reply holds the key itself."""
        key, token = keys.create_key(**asdict(self.read(NewKey)), by=self.caller)
        return Response(describe_new_key(key, token), 201, headers={"Cache-Control": "no-store"})


class Key(ManagementView):
    @declare(KeyData)
    def get(self, request: Request, name: str) -> Response:
        """Read a key's limits and its last use."""
        return Response(describe_key(_find(name, self.caller)))

    @declare(KeyData, body=KeyChanges)
    def patch(self, request: Request, name: str) -> Response:
        """Change a key's models, rate or expiry."""
        key, body = _find(name, self.caller), self.read(KeyChanges)
        changes = {field: value for field, value in asdict(body).items() if value is not UNSET}
        return Response(describe_key(keys.edit_key(key, changes, self.caller)))

    @declare({204: None})
    def delete(self, request: Request, name: str) -> Response:
        """Revoke a key."""
        _find(name, self.caller).revoke()
        return Response(status=204)


class Rotate(ManagementView):
    @declare(NewKeyData, body=Rotation)
    def post(self, request: Request, name: str) -> Response:
        """Give a key a new secret, which only this reply holds. The old one works for a while."""
        key = _find(name, self.caller)
        self.caller.check_not_wider(key)
        keys.check_may_hold(key, self.caller.owner)
        key, token = keys.rotate_key(key, self.read_if_sent(Rotation).grace_hours)
        return Response(describe_new_key(key, token), headers={"Cache-Control": "no-store"})


def _find(name: str, caller: keys.Caller) -> ApiKey:
    key = keys.find_key(name)
    if not caller.oversees(key):
        raise Forbidden("this key may manage only keys that are limited to its own models")
    return key
