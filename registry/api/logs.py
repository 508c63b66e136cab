"""Serves /api/v1/models/{model}/versions/{version}/logs."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.names import parse_ref
from batchline.store.telemetry.version_logs import MAX_LINES
from registry.api.base import ManagementViewSet
from registry.versions.logs import LogData, read_log
from registry.versions.resolve import find_model, find_version


class LogQuerySerializer(serializers.Serializer[Any]):
    """A query for a part of a version's log."""

    after = serializers.CharField(required=False, help_text="The `cursor` of an earlier reply")
    limit = serializers.IntegerField(
        required=False, min_value=1, max_value=MAX_LINES, help_text="Only this many last lines"
    )


@extend_schema(tags=["Versions"])
class LogViewSet(ManagementViewSet):
    """Reads a version's log."""

    @extend_schema(parameters=[LogQuerySerializer], responses=LogData)
    def retrieve(self, request: Request, model: str, version: str) -> Response:
        """Read what a version printed or logged. `version` is a number or an alias."""
        row = find_version(parse_ref(f"{find_model(model).name}@{version}"))
        return Response(read_log(row, **self.validated_query(LogQuerySerializer)))
