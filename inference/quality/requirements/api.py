"""Serves /api/v1/models/{model}/aliases/{alias}/check."""

from django.urls import re_path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from inference.quality.requirements.checks import CheckData, request_check
from registry.api.base import ManagementViewSet
from registry.api.fields import MAX_NUMBER, TextField
from registry.api.serializers import StrictSerializer


class NewCheckSerializer(StrictSerializer):
    """A request to check a version against an alias's requirements."""

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)
    dataset = TextField(default="")
    retry = serializers.BooleanField(default=False)


@extend_schema(tags=["Aliases"])
class CheckViewSet(ManagementViewSet):
    """Says whether a version would meet an alias's requirements."""

    @extend_schema(request=NewCheckSerializer, responses=CheckData)
    def check(self, request: Request, model: str, alias: str) -> Response:
        """Start the missing evaluations, and say how a version stands so far. Repeat it to wait."""
        body = self.validated_body(NewCheckSerializer)
        return Response(request_check(model, alias, self.who, **body))


urlpatterns = [
    re_path(
        "^models/(?P<model>[^/]+)/aliases/(?P<alias>[^/]+)/check/?$",
        CheckViewSet.as_view({"post": "check"}),
    )
]
