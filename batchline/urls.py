from django.contrib import admin
from django.urls import include, path

# Here and not when the apps load, which every worker and command does.
admin.autodiscover()

urlpatterns = [
    path("admin/", admin.site.urls),
    path("", include("inference.urls")),
    path("", include("inference.http.control_room")),
    path("api/v1/", include("inference.jobs.api")),
    path("api/v1/", include("registry.api.urls")),
]
