"""/api/v1/keys"""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import asdict
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import Forbidden
from batchline.core.options import Options
from registry import keys
from registry.api.base import ManagementView
from registry.describe import describe_key, describe_new_key
from registry.models import ApiKey

Moment = Annotated[datetime, Meta(tz=True)]
Names = Annotated[tuple[str, ...], Meta(max_length=1000)]


class NewKey(Options, frozen=True):
    name: str
    scope: Literal["predict", "manage"] = "predict"
    models: Names = ()
    signing: bool = False
    may_trust_code: bool = False
    rate: int | None = None
    expires_at: Moment | None = None


class KeyChanges(Options, frozen=True):
    models: Names | UnsetType = UNSET
    rate: int | UnsetType | None = UNSET
    expires_at: Moment | UnsetType | None = UNSET


class Keys(ManagementView):
    def get(self, request: Request) -> Response:
        revoked = request.query_params.get("revoked") in ("true", "1")
        rows = ApiKey.objects.filter(revoked_at__isnull=not revoked).order_by("name", "pk")
        return self.page([key for key in rows if self.caller.oversees(key)], describe_key)

    def post(self, request: Request) -> Response:
        key, token = keys.create_key(**asdict(self.read(NewKey)), by=self.caller)
        return Response(describe_new_key(key, token), 201, headers={"Cache-Control": "no-store"})


class Key(ManagementView):
    def get(self, request: Request, name: str) -> Response:
        return Response(describe_key(self._find(name)))

    def patch(self, request: Request, name: str) -> Response:
        key, body = self._find(name), self.read(KeyChanges)
        keys.limit_key(
            key,
            models=key.model_names if body.models is UNSET else body.models,
            rate=key.rate if body.rate is UNSET else body.rate,
            expires_at=key.expires_at if body.expires_at is UNSET else body.expires_at,
            by=self.caller,
        )
        return Response(describe_key(key))

    def delete(self, request: Request, name: str) -> Response:
        self._find(name).revoke()
        return Response(status=204)

    def _find(self, name: str) -> ApiKey:
        key = keys.find_key(name)
        if not self.caller.oversees(key):
            raise Forbidden("this key may manage only keys that are limited to its own models")
        return key
