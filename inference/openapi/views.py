"""Serves /api/docs/, /api/schema/ and each version's openapi.json.

The views import what builds a schema only when they are called, to keep start-up short.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing
from functools import cache, wraps
from typing import Any

import msgspec
from django.contrib.auth.views import redirect_to_login
from django.db import connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import re_path
from django.utils.http import urlencode
from django.views.decorators.http import require_safe

from batchline.codecs.native.errors import STATUS, error_body, error_headers
from batchline.core.errors import Forbidden
from batchline.core.names import parse_ref
from batchline.core.versions import Version
from batchline.path_prefix import prefixed
from inference.http.routes import JSON, Reply, Request, Route
from inference.observability.traffic import MaySee
from inference.serving.auth import cached_caller, current_version
from registry.api.errors import as_batchline_error
from registry.auth.keys import bearer_token, find_caller
from registry.teams.reach import reach_of
from registry.versions.resolve import resolve


def _schema_readers_only(view: Callable[[HttpRequest, str, MaySee], HttpResponse]) -> Any:
    """Let any key or staff user through; with `?model=REF`, only those who may see that model."""

    @require_safe
    @wraps(view)
    def guarded(request: HttpRequest) -> HttpResponse:
        ref, header = request.GET.get("model", ""), request.headers.get("Authorization", "")
        try:
            if request.user.is_staff:
                if ref and not request.user.has_perm("registry.view_modelversion"):
                    raise Forbidden("you may not view versions")
                reach = reach_of(request.user)
            elif not header and "text/html" in request.headers.get("Accept", ""):
                return redirect_to_login(request.get_full_path())
            else:
                caller = find_caller(bearer_token(header))
                caller.check_current()
                reach = caller.reach
            if ref:
                reach.check_model(parse_ref(ref).model)
            return view(request, ref, reach.may_use)
        except Exception as error:
            known = as_batchline_error(error)
            status, headers = STATUS[known.code], error_headers(known)
            return JsonResponse(error_body(known), status=status, headers=headers)

    return guarded


@_schema_readers_only
def docs(request: HttpRequest, ref: str, _: MaySee) -> HttpResponse:
    """Show the schema as a page from which requests can be sent."""
    from drf_spectacular.views import SpectacularSwaggerView

    page = SpectacularSwaggerView.as_view(
        authentication_classes=(),
        permission_classes=(),
        template_name="inference/api_docs.html",
        title=f"{ref or 'batchline'} API",
        url=prefixed(f"/api/schema/?{urlencode({'model': ref})}" if ref else "/api/schema/"),
    )
    return page(request)


@_schema_readers_only
def schema(request: HttpRequest, ref: str, may_see: MaySee) -> HttpResponse:
    """Reply with the schema of the whole API, or of the version that `ref` names."""
    if ref:
        return HttpResponse(_version_json(resolve(parse_ref(ref)), ref, may_see), content_type=JSON)
    return JsonResponse(whole_document())


@cache
def whole_document() -> dict[str, Any]:
    """Return the schema of the whole API, as `batchline manage spectacular` writes it."""
    from drf_spectacular.generators import SchemaGenerator

    return dict(SchemaGenerator().get_schema(public=True))  # type: ignore[no-untyped-call]


async def _version_schema(request: Request) -> Reply:
    ref = request.params["ref"]
    version = await current_version(request.token, ref)
    caller = await cached_caller(request.token)

    def build() -> bytes:
        with closing(connection):
            return _version_json(version, ref, caller.may_use)

    return Reply(await asyncio.to_thread(build))


def _version_json(version: Version, ref: str, may_see: MaySee) -> bytes:
    from inference.openapi.native import version_document
    from inference.sample_requests import samples_of

    return msgspec.json.encode(version_document(version, ref, samples_of(version, may_see)))


ROUTES = [Route("GET", r"/api/v1/models/(?P<ref>[^/]+)/openapi\.json", _version_schema)]
urlpatterns = [re_path("^api/docs/?$", docs), re_path("^api/schema/?$", schema)]
