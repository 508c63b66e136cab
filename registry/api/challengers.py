"""Serves an alias's /canary and /shadow, and /api/v1/models/{model}/comparisons."""

from typing import Any

import msgspec
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.releases.policies import CanaryPolicy, ShadowPolicy
from registry.api.aliases import (
    LIVE_OR_AWAITING,
    ReasonQuerySerializer,
    ReasonSerializer,
    reply_with,
)
from registry.api.base import ManagementViewSet
from registry.api.fields import MAX_NUMBER, TypedField
from registry.queries.describe import MoveData
from registry.releases import challengers, evidence
from registry.releases.evidence import ChallengerData, ComparisonData


class _NewChallengerSerializer(ReasonSerializer):
    """Has a field for each option of `policy`, with that option's limits and default."""

    policy: type[msgspec.Struct]

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)

    def get_fields(self) -> dict[str, Any]:
        options = msgspec.structs.fields(self.policy)
        return super().get_fields() | {
            o.name: TypedField(o.type, default=o.default) for o in options
        }


class NewCanarySerializer(_NewChallengerSerializer):
    """A request to answer a share of an alias's requests with another version."""

    policy = CanaryPolicy

    allow_breaking = serializers.BooleanField(default=False)


class NewShadowSerializer(_NewChallengerSerializer):
    """A request to copy a share of an alias's requests to another version, and compare them."""

    policy = ShadowPolicy


class _ChallengerViewSet(ManagementViewSet):
    """Reads and stops an alias's challenger of one `kind`."""

    kind: str

    @extend_schema(responses=ChallengerData)
    def retrieve(self, request: Request, model: str, alias: str) -> Response:
        """Read the challenger's version and policy, and how a canary's recent requests went."""
        row = challengers.find_challenger(model, alias, self.kind)
        return Response(evidence.describe_challenger(row))

    @extend_schema(parameters=[ReasonQuerySerializer], responses={204: None})
    def destroy(self, request: Request, model: str, alias: str) -> Response:
        """Stop the challenger at once."""
        reason = self.validated_query(ReasonQuerySerializer)["reason"]
        challengers.stop_challenger(model, alias, self.kind, self.who, reason)
        return Response(status=204)

    def start(self, model: str, alias: str, body: dict[str, Any]) -> Response:
        return reply_with(challengers.request_challenger(model, alias, self.kind, self.who, **body))


@extend_schema(tags=["Challengers"])
class CanaryViewSet(_ChallengerViewSet):
    """Starts, reads and stops an alias's canary."""

    kind = "canary"

    @extend_schema(request=NewCanarySerializer, responses=LIVE_OR_AWAITING)
    def update(self, request: Request, model: str, alias: str) -> Response:
        """Start or change a canary, through the gate. 202 means that it awaits approval."""
        return self.start(model, alias, self.validated_body(NewCanarySerializer))


@extend_schema(tags=["Challengers"])
class ShadowViewSet(_ChallengerViewSet):
    """Starts, reads and stops an alias's shadow."""

    kind = "shadow"

    @extend_schema(request=NewShadowSerializer, responses=MoveData)
    def update(self, request: Request, model: str, alias: str) -> Response:
        """Start or change a shadow, through the gate."""
        return self.start(model, alias, self.validated_body(NewShadowSerializer))


@extend_schema(tags=["Challengers"])
class ComparisonViewSet(ManagementViewSet):
    """Reads and deletes what a shadow has recorded about two versions."""

    lookup_field = "challenger"

    @extend_schema(responses=ComparisonData)
    def retrieve(self, request: Request, model: str, champion: str, challenger: str) -> Response:
        """Read how two versions compared under a shadow. Each is a number or an alias."""
        return Response(evidence.compare(*evidence.find_pair(model, champion, challenger)))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, model: str, champion: str, challenger: str) -> Response:
        """Delete the comparison, and any inputs that it keeps."""
        evidence.forget(*evidence.find_pair(model, champion, challenger))
        return Response(status=204)
