"""Serves /api/v1/models/{model}/optimizations."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.names import Ref
from batchline.path_prefix import prefixed
from registry.api.base import NUMBER_REGEX, ManagementViewSet
from registry.api.bodies import FORM, is_form, read_form
from registry.api.fields import MAX_NUMBER, FormFlagField, TextField
from registry.api.serializers import StrictFormSerializer, StrictSerializer
from registry.queries.describe import OptimizationData, describe_optimization
from registry.versions import optimizations, uploads
from registry.versions.resolve import find_model, find_version


class NewOptimizationSerializer(StrictSerializer):
    """A request to optimize a version, with no data."""

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)
    allow_loss = serializers.BooleanField(default=False)


class OptimizationFormSerializer(StrictFormSerializer):
    """A form that asks to optimize a version, with a file of rows to check on."""

    file_fields = ("data",)

    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER)
    allow_loss = FormFlagField(default=False)
    data = serializers.FileField(default=None, help_text="Real rows")  # type: ignore[assignment]
    sheet = TextField(default="")
    encoding = TextField(default="")
    decimal = TextField(default="")
    date_order = TextField(default="")


@extend_schema(tags=["Versions"])
class OptimizationViewSet(ManagementViewSet):
    """Starts, follows and cancels the optimizations of a model's versions."""

    lookup_field = "id"
    lookup_value_regex = NUMBER_REGEX

    @extend_schema(responses=OptimizationData)
    def list(self, request: Request, model: str) -> Response:
        """List a model's optimizations, newest first."""
        rows = find_model(model).optimizations.select_related("original", "version")
        return self.page(rows.order_by("-pk"), describe_optimization)

    @extend_schema(
        request={"application/json": NewOptimizationSerializer, FORM: OptimizationFormSerializer},
        responses={202: OptimizationData},
    )
    def create(self, request: Request, model: str) -> Response:
        """Look for a faster form of a version. A worker registers the best as a new version."""
        name = find_model(model).name
        body: dict[str, Any]
        if is_form(request):
            form = read_form(request, uploads.check_upload_size)
            body = self.validated(OptimizationFormSerializer, form)
        else:
            body = self.validated_body(NewOptimizationSerializer)
        row = optimizations.request_from_upload(
            find_version(Ref(name, body["version"])),
            body.get("data"),
            body,
            may_trust_code=not uploads.why_untrusted(self.caller.may_trust_code),
            created_by=self.who,
        )
        location = prefixed(f"/api/v1/models/{name}/optimizations/{row.pk}")
        return Response(describe_optimization(row), 202, headers={"Location": location})

    @extend_schema(responses=OptimizationData)
    def retrieve(self, request: Request, model: str, id: str) -> Response:
        """Read an optimization, with its progress or its report."""
        row = optimizations.find_optimization(find_model(model), int(id))
        return Response(describe_optimization(row))

    @extend_schema(request=None, responses=OptimizationData)
    @action(detail=True, methods=["post"])
    def cancel(self, request: Request, model: str, id: str) -> Response:
        """Stop an optimization, and delete its data."""
        optimizations.cancel(row := optimizations.find_optimization(find_model(model), int(id)))
        return Response(describe_optimization(row))
