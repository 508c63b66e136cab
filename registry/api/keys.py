"""Serves /api/v1/keys."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import Forbidden
from registry.api.base import ManagementViewSet
from registry.api.fields import Moment, NamesField, QueryFlagField, TextField, TypedField
from registry.api.serializers import StrictSerializer
from registry.auth import keys
from registry.models import ApiKey
from registry.queries import listing
from registry.queries.describe import KeyData, NewKeyData, describe_key, describe_new_key


class NewKeySerializer(StrictSerializer):
    """A request to make a key. With no `models`, the key may use all within its team's reach."""

    name = TextField()
    scope = serializers.ChoiceField(ApiKey.Scope.values, default="predict")
    models = NamesField(default=list)
    team = TextField(allow_null=True, default=None, help_text="By default, this key's")
    all_teams = serializers.BooleanField(default=False)
    signing = serializers.BooleanField(default=False)
    may_trust_code = serializers.BooleanField(default=False)
    may_approve = serializers.BooleanField(default=False)
    may_read_log = serializers.BooleanField(default=False)
    rate = serializers.IntegerField(allow_null=True, default=None)
    expires_at = TypedField(Moment | None, default=None)


class KeyChangesSerializer(StrictSerializer):
    """A request to change a key's limits. What it leaves out stays, and null lifts a limit."""

    models = NamesField(required=False)
    team = TextField(allow_null=True, required=False)
    all_teams = serializers.BooleanField(required=False)
    rate = serializers.IntegerField(allow_null=True, required=False)
    expires_at = TypedField(Moment | None, required=False)


class RotationSerializer(StrictSerializer):
    """A request for a new secret. The old one works for `grace_hours` more."""

    grace_hours = serializers.IntegerField(default=keys.DEFAULT_GRACE_HOURS)


class KeyQuerySerializer(serializers.Serializer[Any]):
    """A query for the revoked keys, in place of those in use."""

    revoked = QueryFlagField(default=False)


@extend_schema(tags=["Keys"])
class KeyViewSet(ManagementViewSet):
    """Lists, makes, changes, rotates and revokes API keys."""

    lookup_field = "name"
    # A key's name may hold slashes.
    lookup_value_regex = ".+?"

    @extend_schema(parameters=[KeyQuerySerializer], responses=KeyData)
    def list(self, request: Request) -> Response:
        """List the keys in use, or the revoked ones."""
        rows = listing.keys(self.validated_query(KeyQuerySerializer)["revoked"])
        return self.page([key for key in rows if self.caller.oversees(key)], describe_key)

    @extend_schema(request=NewKeySerializer, responses={201: NewKeyData})
    def create(self, request: Request) -> Response:
        """Make a key. Only this reply holds the key itself."""
        key, token = keys.create_key(**self.validated_body(NewKeySerializer), by=self.caller)
        return Response(describe_new_key(key, token), 201, headers={"Cache-Control": "no-store"})

    @extend_schema(responses=KeyData)
    def retrieve(self, request: Request, name: str) -> Response:
        """Read a key's limits and its last use."""
        return Response(describe_key(self._find(name)))

    @extend_schema(request=KeyChangesSerializer, responses=KeyData)
    def partial_update(self, request: Request, name: str) -> Response:
        """Change a key's team, models, rate or expiry."""
        key, changes = self._find(name), self.validated_body(KeyChangesSerializer)
        return Response(describe_key(keys.edit_key(key, changes, self.caller)))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, name: str) -> Response:
        """Revoke a key."""
        self._find(name).revoke()
        return Response(status=204)

    @extend_schema(request=RotationSerializer, responses=NewKeyData)
    @action(detail=True, methods=["post"])
    def rotate(self, request: Request, name: str) -> Response:
        """Give a key a new secret, which only this reply holds. The old one works for a while."""
        key = self._find(name)
        self.caller.check_not_wider(key)
        keys.check_may_hold(key, self.caller.owner)
        body = self.validated_body(RotationSerializer, optional=True)
        key, token = keys.rotate_key(key, body["grace_hours"])
        return Response(describe_new_key(key, token), headers={"Cache-Control": "no-store"})

    def _find(self, name: str) -> ApiKey:
        key = keys.find_key(name)
        if not self.caller.oversees(key):
            raise Forbidden("this key may manage only keys within its own team and models")
        return key
