"""Defines what every management route shares: the check of a key's models, paging and routing."""

from collections.abc import Callable, Iterable
from typing import Any

from rest_framework.pagination import LimitOffsetPagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.routers import Route, SimpleRouter
from rest_framework.serializers import Serializer
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from batchline.core.errors import Forbidden, NotFound
from registry.api.access import caller_of
from registry.api.bodies import read_json
from registry.auth.keys import Caller

NUMBER_REGEX = "[0-9]{1,9}"


class Pagination(LimitOffsetPagination):
    """Pages a list by the query's `limit` and `offset`."""

    default_limit = 100
    max_limit = 1000

    def get_schema_operation_parameters(self, view: APIView) -> list[dict[str, Any]]:
        """Describe `limit` and `offset` with their bounds, which DRF leaves out."""
        limit, offset = super().get_schema_operation_parameters(view)
        limit["schema"] |= {"minimum": 1, "maximum": self.max_limit}
        offset["schema"] |= {"minimum": 0}
        return [limit, offset]

    def get_paginated_response_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Describe a page in OpenAPI 3.1. DRF's own uses `nullable`, which only 3.0 knows."""
        link = {"type": ["string", "null"]}
        fields = {"count": {"type": "integer"}, "next": link, "previous": link, "results": schema}
        return {"type": "object", "properties": fields, "required": list(fields)}


class ManagementViewSet(ViewSet):
    """The base of the management API's viewsets.

    If the path names a `model`, the key is checked against it before anything is read or looked up.
    """

    lookup_value_regex = "[^/]+"
    pagination_class = Pagination

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if "model" in kwargs:
            self.caller.check_model(kwargs["model"])

    @property
    def caller(self) -> Caller:
        """The key that sent the request, with its rights."""
        return caller_of(self.request)

    @property
    def who(self) -> str:
        """The caller's name as the history records it."""
        return f"key:{self.caller.name}"

    def validated(self, serializer_class: type[Serializer[Any]], data: Any) -> dict[str, Any]:
        """Return the serializer's `validated_data`, or raise the error that becomes a 400."""
        serializer = serializer_class(data=data, context={"request": self.request})
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)

    def validated_body(
        self, serializer_class: type[Serializer[Any]], optional: bool = False
    ) -> dict[str, Any]:
        """Validate the JSON body. If it is `optional` and absent, return the defaults."""
        request = self.request
        # Some clients send an empty form in place of no body.
        absent = optional and (request.content_type.startswith("multipart/") or not request.body)
        return self.validated(serializer_class, {} if absent else read_json(request))

    def validated_query(self, serializer_class: type[Serializer[Any]]) -> dict[str, Any]:
        """Validate the query string."""
        return self.validated(serializer_class, self.request.query_params)

    def page(self, rows: Any, describe: Callable[[Any], object]) -> Response:
        """Reply with the page of `rows` that the query asks for, each as `describe` gives it."""
        paginator = self.pagination_class()
        shown: Iterable[object] = paginator.paginate_queryset(rows, self.request) or ()
        return paginator.get_paginated_response([describe(row) for row in shown])


class InstallationViewSet(ManagementViewSet):
    """The base of routes that span all models. It refuses a key that is limited to some."""

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if not self.caller.reach.everything:
            remedy = "; on the server, run `batchline key edit NAME --all-teams`"
            raise Forbidden(
                "this route needs a key that is not limited to some models or teams"
                + remedy * (not self.caller.models and not self.caller.team)
            )


class Router(SimpleRouter):
    """Routes to viewsets, with or without a slash at the end of the path."""

    # Extra actions come first. A key's name may hold slashes, so `keys/{name}` would otherwise
    # match `keys/a/rotate`.
    routes = sorted(SimpleRouter.routes, key=lambda route: isinstance(route, Route))

    def __init__(self) -> None:
        super().__init__()
        self.trailing_slash = "/?"


class NoSuchRouteView(APIView):
    """Answers an unknown path with the API's JSON error, where Django would send a page."""

    permission_classes = ()

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        raise NotFound(f"no route {request.path[:200]!r}")
