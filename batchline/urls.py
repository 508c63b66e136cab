"""Lists Django's URLs: the admin, the inference routes and the management API."""

import sys

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from django.views.defaults import server_error

from batchline.core.system.disk import DISK_FULL, is_disk_full

# Here and not when the apps load, which every worker and command does.
admin.autodiscover()

urlpatterns = [
    path("admin/", admin.site.urls),
    path("", include("inference.urls")),
    path("api/v1/", include("inference.api.control_room")),
    path("api/v1/", include("inference.jobs.api")),
    # It ends with the route that answers every unknown path.
    path("api/v1/", include("registry.api.urls")),
]


def handler500(request: HttpRequest) -> HttpResponse:
    """Return Django's page for an unexpected error, or a 503 if the cause is a full disk."""
    if is_disk_full(sys.exception()):
        return HttpResponse(DISK_FULL, "text/plain", status=503)
    return server_error(request)
