"""Serves a version's `drift` and `reference`, below /api/v1/models/{model}/versions/{version}."""

from typing import Any

from django.urls import re_path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.data.columns import MAX_COLUMNS
from batchline.core.errors import BadRequest, Forbidden
from batchline.core.names import parse_ref
from inference.jobs import lifecycle
from inference.quality.drift import reference, report, watch
from registry.api.base import ManagementViewSet
from registry.api.bodies import FORM, is_form, read_form
from registry.api.fields import Moment, TextField, TypedField, UploadsField
from registry.api.serializers import StrictFormSerializer, StrictSerializer
from registry.models import ModelVersion
from registry.versions.resolve import find_model, find_version


class DriftQuerySerializer(serializers.Serializer[Any]):
    """A query for the drift of a period: by default the last day, or else the last week."""

    since = TypedField(Moment, required=False)
    until = TypedField(Moment, required=False)
    details = serializers.BooleanField(
        default=False, help_text="Add each column's distributions, and the hourly scores"
    )


class ReferenceFormSerializer(StrictFormSerializer):
    """A form with the file that is to be a version's reference, and how to read it."""

    file_fields = ("file",)

    file = UploadsField()
    sheet = TextField(default="")
    encoding = TextField(default="")
    decimal = TextField(default="")
    date_order = TextField(default="")
    columns = serializers.ListField(child=TextField(), default=list)


class IgnoredColumnsSerializer(StrictSerializer):
    """The columns that never count as drifted."""

    ignored = serializers.ListField(child=TextField(), max_length=MAX_COLUMNS)


@extend_schema(tags=["Quality"])
class DriftViewSet(ManagementViewSet):
    """Compares a version's log with its reference."""

    @extend_schema(parameters=[DriftQuerySerializer], responses=report.DriftReport)
    def retrieve(self, request: Request, model: str, version: str) -> Response:
        """Show how far each input and output has moved. `version` is a number or an alias."""
        row, query = _find(model, version), self.validated_query(DriftQuerySerializer)
        is_chosen = "since" in query or "until" in query
        if query["details"] and is_chosen and not self.caller.may_read_log:
            # Two periods that differ by one request would show its values.
            raise Forbidden("the details of a chosen period need a key made with --may-read-log")
        found = report.measure(row, **query)
        if query["details"]:
            found["history"] = watch.history(row)
        if not self.caller.may_read_log:
            report.without_new_values(found["columns"])
        return Response(found)


@extend_schema(tags=["Quality"])
class ReferenceViewSet(ManagementViewSet):
    """Shows and changes what a version's log is compared with."""

    @extend_schema(responses=reference.ReferenceData)
    def retrieve(self, request: Request, model: str, version: str) -> Response:
        """Show a version's reference, and the progress of the latest upload."""
        return Response(reference.describe_reference(_find(model, version)))

    @extend_schema(
        request={FORM: ReferenceFormSerializer}, responses={202: reference.ReferenceData}
    )
    def create(self, request: Request, model: str, version: str) -> Response:
        """Run a file through a version, and keep only its statistics, as the reference."""
        row = _find(model, version)
        if not is_form(request):
            raise BadRequest("expected a multipart form with `file`")
        form = self.validated(ReferenceFormSerializer, read_form(request, lifecycle.check_size))
        sent = [(file.name or "", file) for file in form["file"]]
        reference.set_reference(row, sent, form, self.who)
        return Response(reference.describe_reference(row), 202)

    @extend_schema(request=IgnoredColumnsSerializer, responses=reference.ReferenceData)
    def partial_update(self, request: Request, model: str, version: str) -> Response:
        """Choose the columns that never count as drifted."""
        row = _find(model, version)
        report.ignore_columns(row, self.validated_body(IgnoredColumnsSerializer)["ignored"])
        return Response(reference.describe_reference(row))

    @extend_schema(responses={204: None})
    def destroy(self, request: Request, model: str, version: str) -> Response:
        """Delete the statistics of a version's file, so that its example counts again."""
        reference.remove_reference(_find(model, version))
        return Response(status=204)


def _find(model: str, version: str) -> ModelVersion:
    return find_version(parse_ref(f"{find_model(model).name}@{version}"))


_VERSION = "models/(?P<model>[^/]+)/versions/(?P<version>[^/]+)"
_METHODS = {"get": "retrieve", "post": "create", "patch": "partial_update", "delete": "destroy"}

urlpatterns = [
    re_path(f"^{_VERSION}/drift/?$", DriftViewSet.as_view({"get": "retrieve"})),
    re_path(f"^{_VERSION}/reference/?$", ReferenceViewSet.as_view({**_METHODS})),
]
