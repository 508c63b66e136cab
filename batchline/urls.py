"""Lists Django's URLs: the admin, the inference routes and the management API."""

import sys

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from django.views.defaults import page_not_found, permission_denied, server_error

from batchline.core.errors import NotFound
from batchline.core.system.disk import DISK_FULL, is_disk_full
from inference.protocols.exchange import string_error
from registry.admin import error_pages
from registry.auth.sso import views as sso

# Here and not when the apps load, which every worker and command does.
admin.autodiscover()

urlpatterns = [
    path("admin/login/callback/", sso.callback, name="sso"),
    path("admin/", admin.site.urls),
    path("", include("inference.urls")),
    path("api/v1/", include("inference.api.control_room")),
    path("api/v1/", include("inference.jobs.api")),
    path("api/v1/", include("inference.usage.api")),
    path("api/v1/", include("inference.quality.evaluation.api")),
    path("api/v1/", include("inference.quality.log.api")),
    path("api/v1/", include("inference.quality.requirements.api")),
    path("api/v1/", include("inference.quality.feedback.api")),
    path("api/v1/", include("inference.quality.drift.api")),
    # It ends with the route that answers every unknown path.
    path("api/v1/", include("registry.api.urls")),
]


def handler403(request: HttpRequest, exception: Exception) -> HttpResponse:
    """Return the admin's page for what a user may not do, or else Django's."""
    if error_pages.is_in_admin(request):
        return error_pages.forbidden_page(request)
    return permission_denied(request, exception)


def handler404(request: HttpRequest, exception: Exception) -> HttpResponse:
    """Return the admin's page for an unknown path, JSON among other protocols', or Django's."""
    if error_pages.is_in_admin(request):
        return error_pages.missing_page(request)
    if request.path_info.startswith(("/v1/", "/v2/")):
        reply = string_error(NotFound(f"no route {request.path[:200]!r}"))
        return HttpResponse(reply.body, reply.content_type, reply.status)
    return page_not_found(request, exception)


def handler500(request: HttpRequest) -> HttpResponse:
    """Return Django's page for an unexpected error, or a 503 if the cause is a full disk."""
    if is_disk_full(sys.exception()):
        return HttpResponse(DISK_FULL, "text/plain", status=503)
    return server_error(request)
