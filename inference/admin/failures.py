"""Serves the admin pages that list failed items and look up a request."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from batchline.core.errors import NotFound
from batchline.store.connection import REDIS_ERRORS, unavailable
from inference.observability.failed_items import failing_codes, look_up, recent_failures
from registry.admin.pages import page, render
from registry.admin_site import VIEW_MODELS
from registry.models import ModelVersion, RegisteredModel

admin.site.index_template = "admin/inference/home.html"


@page("failures/", "failures", VIEW_MODELS)
def all_failures(request: HttpRequest) -> HttpResponse:
    return render(request, "admin/inference/failures.html", "Failed items", **_listed(request, ""))


@page("registry/registeredmodel/<int:pk>/failures/", "model_failures", VIEW_MODELS)
def model_failures(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    context = _listed(request, model.name) | {"model": model, "tab": "failures"}
    return render(request, "admin/inference/failures.html", "Failed items", **context)


@page("lookup/", "lookup", VIEW_MODELS)
def request_page(request: HttpRequest) -> HttpResponse:
    request_id = request.GET.get("id", "").strip()
    context: dict[str, Any] = {"request_id": request_id}
    try:
        if request_id:
            record = context["record"] = look_up(request_id)
            versions = ModelVersion.objects.filter(model__name=record["model"])
            context["version"] = versions.filter(number=record["version"]).first()
    except NotFound as error:
        context["trouble"] = error
    except REDIS_ERRORS as error:
        context["trouble"] = unavailable(error)
    return render(request, "admin/inference/lookup.html", "Look up a request", **context)


def _listed(request: HttpRequest, model: str) -> dict[str, Any]:
    code = request.GET.get("code", "")
    try:
        failures = recent_failures(model=model, code=code)
        return {"failures": failures, "code": code, "codes": failing_codes(model)}
    except REDIS_ERRORS as error:
        return {"trouble": unavailable(error)}
