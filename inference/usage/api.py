"""Serves /api/v1/usage."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from inference.usage.report import UsageReport, usage_report
from registry.api.base import ManagementViewSet, Router
from registry.api.fields import TextField


class UsageQuerySerializer(serializers.Serializer[Any]):
    """A query that chooses the first and the last day of a report, and perhaps one model."""

    since = serializers.DateField(required=False)
    until = serializers.DateField(required=False)
    model = TextField(default="")


@extend_schema(tags=["Control room"])
class UsageViewSet(ManagementViewSet):
    """Shows the use of the teams and the models that the key reaches."""

    @extend_schema(parameters=[UsageQuerySerializer], responses=UsageReport)
    @action(detail=False)
    def usage(self, request: Request) -> Response:
        """Show items, compute time and stored bytes, by team and by key."""
        query = self.validated_query(UsageQuerySerializer)
        if query["model"]:
            self.caller.check_model(query["model"])
        return Response(usage_report(self.caller.reach, **query))


router = Router()
router.register("", UsageViewSet, "usage")
urlpatterns = router.urls
