"""Serves /api/v1/models/{model}/log."""

from typing import Any, get_args

from django.http import HttpResponseBase
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import Forbidden
from inference.jobs.options import OutputFormat
from inference.quality.log import erasure, export, status
from inference.quality.log.entry import Source
from registry.api.base import ManagementViewSet, Router
from registry.api.fields import MAX_NUMBER, Moment, TextField, TypedField
from registry.api.serializers import StrictSerializer
from registry.versions.resolve import find_model

_LOG = "models/(?P<model>[^/]+)/log"


class LogExportQuerySerializer(serializers.Serializer[Any]):
    """A query that chooses rows of the prediction log, and the file's format."""

    format = serializers.ChoiceField(get_args(OutputFormat), default="parquet")
    version = serializers.IntegerField(min_value=1, max_value=MAX_NUMBER, required=False)
    since = TypedField(Moment, required=False)
    until = TypedField(Moment, required=False)
    source = serializers.ChoiceField(get_args(Source), required=False)  # type: ignore[assignment]
    status = serializers.ChoiceField(["ok", "error"], required=False)


class LogDeletionSerializer(StrictSerializer):
    """A request to delete rows of the prediction log, by requests' ids or items' own ids."""

    ids = serializers.ListField(child=TextField(), min_length=1, max_length=erasure.MAX_IDS)


@extend_schema(tags=["Prediction log"])
class PredictionLogViewSet(ManagementViewSet):
    """Describes a model's prediction log, exports it, and deletes from it."""

    @extend_schema(responses=status.LogStatus)
    @action(detail=False, url_path=_LOG)
    def log_status(self, request: Request, model: str) -> Response:
        """Show what each version logs, keeps and has dropped."""
        return Response(status.status(find_model(model)))

    @extend_schema(
        parameters=[LogExportQuerySerializer], responses={(200, "*/*"): OpenApiTypes.BINARY}
    )
    @action(detail=False, url_path=f"{_LOG}/export")
    def export_log(self, request: Request, model: str) -> HttpResponseBase:
        """Download a period of the log as one table."""
        self._check_permission()
        query = self.validated_query(LogExportQuerySerializer)
        form = query.pop("format")
        return export.download(request._request, find_model(model), form, export.Selection(**query))

    @extend_schema(request=LogDeletionSerializer, responses=erasure.Erased)
    @action(detail=False, methods=["post"], url_path=f"{_LOG}/delete")
    def delete_from_log(self, request: Request, model: str) -> Response:
        """Remove requests or items from the log for good, with their labels."""
        self._check_permission()
        ids = self.validated_body(LogDeletionSerializer)["ids"]
        return Response(erasure.erase(find_model(model), ids, self.who))

    def _check_permission(self) -> None:
        if not self.caller.may_read_log:
            raise Forbidden("this needs a key made with --may-read-log")


router = Router()
router.register("", PredictionLogViewSet, "prediction-log")
urlpatterns = router.urls
