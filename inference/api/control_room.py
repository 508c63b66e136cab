"""The management API's routes for what the admin's control room shows."""

from typing import Any, TypedDict, TypeVar

import msgspec
from django.urls import re_path
from rest_framework.request import Request
from rest_framework.response import Response

from batchline.core.errors import BadRequest
from batchline.store.telemetry.series import Period
from inference.observability import failed_items, overview, traffic
from registry.api.base import ManagementView
from registry.api.contract import declare
from registry.versions.resolve import find_model

T = TypeVar("T")


class TrafficQuery(TypedDict, total=False):
    period: Period
    version: int


class FailuresQuery(TypedDict, total=False):
    code: str
    limit: failed_items.Limit


class FailureList(TypedDict):
    results: list[failed_items.FailedItems]


class _View(ManagementView):
    @property
    def may_see(self) -> traffic.MaySee:
        return self.caller.may_use if self.caller.models else traffic.sees_all

    def query(self, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.request.query_params.dict(), kind, strict=False)
        except msgspec.ValidationError as error:
            raise BadRequest(f"the query is not valid: {error}") from error

    def list_failures(self, **which: Any) -> Response:
        found = failed_items.recent_failures(self.may_see, **which, **self.query(FailuresQuery))
        return Response({"results": found})


class OverviewView(_View):
    @declare(overview.Overview)
    def get(self, request: Request) -> Response:
        """Show the problems, every model's recent traffic, and the workers."""
        return Response(overview.overview(self.may_see))


class TrafficView(_View):
    @declare(traffic.Series, query=TrafficQuery.__annotations__)
    def get(self, request: Request, model: str) -> Response:
        """Show a model's throughput, errors, latency and batch size over time."""
        return Response(traffic.series(find_model(model).name, **self.query(TrafficQuery)))


class FailuresView(_View):
    @declare(FailureList, query=FailuresQuery.__annotations__)
    def get(self, request: Request) -> Response:
        """List the latest failed items, newest first."""
        return self.list_failures()


class ModelFailuresView(_View):
    @declare(FailureList, query=FailuresQuery.__annotations__)
    def get(self, request: Request, model: str) -> Response:
        """List a model's latest failed items, newest first."""
        return self.list_failures(model=find_model(model).name)


class LookUpView(_View):
    @declare(failed_items.RequestRecord)
    def get(self, request: Request, id: str) -> Response:
        """Show what is known of a request, whichever key made it. Outputs are never shown."""
        return Response(failed_items.look_up(id, self.may_see))


_MODEL = "models/(?P<model>[^/]+)"
_ROUTES = {
    "overview": OverviewView,
    f"{_MODEL}/traffic": TrafficView,
    "failures": FailuresView,
    f"{_MODEL}/failures": ModelFailuresView,
    "lookup/(?P<id>[^/]+)": LookUpView,
}

urlpatterns = [re_path(f"^api/v1/{route}/?$", view.as_view()) for route, view in _ROUTES.items()]
