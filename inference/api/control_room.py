"""Serves what the admin's control room shows, as routes of the management API."""

from typing import Any, TypedDict, get_args

import msgspec
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.fields import empty
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.config.options import error_text
from batchline.core.errors import BadRequest
from batchline.store.telemetry.series import Period
from inference.observability import failed_items, overview, traffic
from registry.api.base import ManagementViewSet, Router
from registry.api.fields import TextField, TypedField
from registry.api.serializers import as_validation_error, json_type
from registry.versions.resolve import find_model

_MODEL = "models/(?P<model>[^/]+)"


class _QuerySerializer(serializers.Serializer[Any]):
    """Converts a query's texts to the types of its fields. An empty number is an error."""

    def run_validation(self, data: Any = empty) -> Any:
        types = {name: json_type(field) for name, field in self.fields.items()}
        query = TypedDict("query", types, total=False)  # type: ignore[misc]
        try:
            return super().run_validation(msgspec.convert(data.dict(), query, strict=False))
        except msgspec.ValidationError as error:
            message = f"the query is not valid: {error_text(error)}"
            raise as_validation_error(BadRequest(message)) from error


class TrafficQuerySerializer(_QuerySerializer):
    """A query that chooses the period of a model's traffic, and perhaps one version."""

    period = serializers.ChoiceField(get_args(Period), required=False)
    version = serializers.IntegerField(required=False)


class FailuresQuerySerializer(_QuerySerializer):
    """A query that narrows the failed items to one error code, or limits their number."""

    code = TextField(required=False)
    limit = TypedField(failed_items.Limit, required=False)


class FailureList(TypedDict):
    """The latest failed items, newest first."""

    results: list[failed_items.FailedItems]


@extend_schema(tags=["Control room"])
class ControlRoomViewSet(ManagementViewSet):
    """Shows problems, traffic, failed items and requests, for the models that the key may use."""

    @extend_schema(responses=overview.Overview)
    @action(detail=False, url_path="overview")
    def show_overview(self, request: Request) -> Response:
        """Show the problems, every model's recent traffic, and the workers."""
        return Response(overview.overview(self._may_see()))

    @extend_schema(parameters=[TrafficQuerySerializer], responses=traffic.Series)
    @action(detail=False, url_path=f"{_MODEL}/traffic")
    def model_traffic(self, request: Request, model: str) -> Response:
        """Show a model's throughput, errors, latency and batch size over time."""
        name = find_model(model).name
        return Response(traffic.series(name, **self.validated_query(TrafficQuerySerializer)))

    @extend_schema(parameters=[FailuresQuerySerializer], responses=FailureList)
    @action(detail=False)
    def failures(self, request: Request) -> Response:
        """List the latest failed items, newest first."""
        return self._failures()

    @extend_schema(parameters=[FailuresQuerySerializer], responses=FailureList)
    @action(detail=False, url_path=f"{_MODEL}/failures")
    def model_failures(self, request: Request, model: str) -> Response:
        """List a model's latest failed items, newest first."""
        return self._failures(find_model(model).name)

    @extend_schema(responses=failed_items.RequestRecord)
    @action(detail=False, url_path="lookup/(?P<id>.+?)")
    def look_up(self, request: Request, id: str) -> Response:
        """Show what is known of a request, whichever key made it.

        A key that may read the prediction log also gets its items there, and may give an item's id.
        """
        return Response(failed_items.look_up(id, self._may_see(), self.caller.may_read_log))

    def _may_see(self) -> traffic.MaySee:
        return traffic.sees_all if self.caller.reach.everything else self.caller.may_use

    def _failures(self, model: str = "") -> Response:
        query = self.validated_query(FailuresQuerySerializer)
        return Response({"results": failed_items.recent_failures(self._may_see(), model, **query)})


router = Router()
router.register("", ControlRoomViewSet, "control-room")
urlpatterns = router.urls
