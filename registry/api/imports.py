"""Serves /api/v1/models/{model}/import-records."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.base import ManagementViewSet
from registry.api.fields import TypedField
from registry.api.serializers import StrictSerializer
from registry.versions.import_records import ImportRecordData, describe_record, set_record
from registry.versions.resolve import find_model


class ImportRecordSerializer(StrictSerializer):
    """A request to store what an import has brought over."""

    record = TypedField(dict[str, Any])


@extend_schema(tags=["Models"])
class ImportRecordViewSet(ManagementViewSet):
    """Keeps what `batchline import` remembers between its runs."""

    lookup_field = "name"

    @extend_schema(responses=ImportRecordData)
    def list(self, request: Request, model: str) -> Response:
        """List a model's import records."""
        return self.page(find_model(model).import_records.order_by("pk"), describe_record)

    @extend_schema(request=ImportRecordSerializer, responses=ImportRecordData)
    def update(self, request: Request, model: str, name: str) -> Response:
        """Create or replace an import record."""
        row, body = find_model(model), self.validated_body(ImportRecordSerializer)
        return Response(describe_record(set_record(row, name, body["record"])))
