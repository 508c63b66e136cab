"""Serves the requirements of a model's aliases."""

from typing import Any

import msgspec
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.releases.requirements import RequirementTerms
from registry.api.aliases import (
    LIVE_OR_AWAITING,
    ReasonQuerySerializer,
    ReasonSerializer,
    reply_with,
)
from registry.api.base import NUMBER_REGEX, ManagementViewSet
from registry.api.fields import TextField, TypedField
from registry.releases import requirements
from registry.releases.requirements import RequirementData, describe_requirement


class NewRequirementSerializer(ReasonSerializer):
    """A request that every move of an alias meet a bound on a metric, on a kept data set."""

    alias = TextField()

    def get_fields(self) -> dict[str, Any]:
        return super().get_fields() | {
            term.name: TypedField(term.type, required=term.required)
            for term in msgspec.structs.fields(RequirementTerms)
        }


class RequirementQuerySerializer(serializers.Serializer[Any]):
    """A query for the requirements of one alias."""

    alias = TextField(default="")


@extend_schema(tags=["Aliases"])
class RequirementViewSet(ManagementViewSet):
    """Lists, adds and removes what a model's aliases require of a version."""

    lookup_field = "number"
    lookup_value_regex = NUMBER_REGEX

    @extend_schema(parameters=[RequirementQuerySerializer], responses=RequirementData)
    def list(self, request: Request, model: str) -> Response:
        """List the requirements of a model's aliases."""
        alias = self.validated_query(RequirementQuerySerializer)["alias"]
        return self.page(requirements.of_model(model, alias), describe_requirement)

    @extend_schema(request=NewRequirementSerializer, responses={201: RequirementData})
    def create(self, request: Request, model: str) -> Response:
        """Add a requirement to an alias, which need not exist yet."""
        body = self.validated_body(NewRequirementSerializer)
        return Response(describe_requirement(requirements.add(model, by=self.who, **body)), 201)

    @extend_schema(parameters=[ReasonQuerySerializer], responses=LIVE_OR_AWAITING)
    def destroy(self, request: Request, model: str, number: str) -> Response:
        """Remove a requirement. 202 if its alias is protected, and that awaits approval."""
        reason = self.validated_query(ReasonQuerySerializer)["reason"]
        return reply_with(requirements.request_removal(model, int(number), self.who, reason))
