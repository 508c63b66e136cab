"""Lists the inference routes: `ROUTES` for `batchline.asgi`, and `urlpatterns` for Django."""

from django.urls import re_path

from inference import protocols
from inference.api import operations, stream, views
from inference.http.django_bridge import LoopView, django_view
from inference.observability.tracing.http import traced_routes
from inference.openapi import views as openapi

_MODEL = "/api/v1/models/(?P<ref>[^/]+)"
PREDICT = f"{_MODEL}/predict"
_VIEWS: dict[str, type[LoopView]] = {
    PREDICT: views.PredictView,
    f"{_MODEL}/validate": views.ValidateView,
    f"{_MODEL}/requests": views.SubmitView,
    "/api/v1/requests/(?P<id>[^/]+)": views.RequestView,
}
_PLAIN = [*operations.ROUTES, *stream.ROUTES, *openapi.ROUTES, *protocols.ROUTES]

ROUTES = [*(route for pattern, view in _VIEWS.items() for route in view.routes(pattern)), *_PLAIN]
ROUTES = traced_routes(ROUTES)

urlpatterns = [
    *openapi.urlpatterns,
    *(re_path(f"^{pattern[1:]}/?$", view.as_view()) for pattern, view in _VIEWS.items()),
    *(re_path(f"^(?:{route.pattern[1:]})/?$", django_view(_PLAIN)) for route in _PLAIN),
]
