"""Serves the admin pages that list failed items and look up an id."""

from typing import Any

from django.contrib import admin
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from batchline.core.errors import NotFound
from batchline.store.connection import REDIS_ERRORS, unavailable
from inference.models import Job, LogFile
from inference.models.log import READ_LOG
from inference.observability.failed_items import (
    SHORT_ID,
    RequestRecord,
    failing_codes,
    look_up,
    recent_failures,
)
from inference.observability.traffic import MaySee
from registry.admin.pages import page, render, url_of
from registry.admin_site import VIEW_MODELS
from registry.models import ApiKey, Delivery, ModelVersion, RegisteredModel
from registry.models.fields import storable
from registry.teams.reach import reach_of

admin.site.index_template = "admin/inference/home.html"


@page("failures/", "failures", VIEW_MODELS, filters=True)
def all_failures(request: HttpRequest) -> HttpResponse:
    return render(request, "admin/inference/failures.html", "Failed items", **_listed(request, ""))


@page("registry/registeredmodel/<int:pk>/failures/", "model_failures", VIEW_MODELS)
def model_failures(request: HttpRequest, pk: int) -> HttpResponse:
    model = get_object_or_404(RegisteredModel, pk=pk)
    context = _listed(request, model.name) | {"model": model, "tab": "failures"}
    return render(request, "admin/inference/failures.html", "Failed items", **context)


@page("lookup/", "lookup", VIEW_MODELS, filters=True)
def request_page(request: HttpRequest) -> HttpResponse:
    """Show the request that has an id, or go to the job, delivery or key that has it."""
    typed = request.GET.get("id", "").strip()
    # As it is copied from a list, a log line or a reply.
    request_id = storable(typed).strip("\"'…. ").lower().removeprefix("job ")
    context: dict[str, Any] = {"request_id": typed}
    in_log = context["in_log"] = request.user.has_perm(READ_LOG) and LogFile.objects.exists()
    try:
        if row := _row_with_id(request, request_id, Job, ApiKey):
            return redirect(url_of(row))
        if typed:
            may_see = reach_of(request.user).may_use
            record = context["record"] = _look_up(request_id, storable(typed), may_see, in_log)
            versions = ModelVersion.objects.filter(model__name=record["model"])
            context["version"] = versions.filter(number=record["version"]).first()
    except NotFound as error:
        # A callback has the id of its request, which comes first.
        if row := _row_with_id(request, request_id, Delivery):
            return redirect(url_of(row))
        context["trouble"] = error
    except REDIS_ERRORS as error:
        context["trouble"] = unavailable(error)
    return render(request, "admin/inference/lookup.html", "Look up", **context)


def _look_up(request_id: str, typed: str, may_see: MaySee, in_log: bool) -> RequestRecord:
    """Look up a request's id or, failing that, an item's own id, which must be as it was typed."""
    try:
        return look_up(request_id, may_see, in_log)
    except NotFound:
        if not in_log or typed == request_id:
            raise
    return look_up(typed, may_see, in_log=True)


def _row_with_id(request: HttpRequest, id: str, *tables: type[Model]) -> Model | None:
    """Return the one row that the user may view, and whose id begins like this."""
    for table in tables:
        field, start = "uid", id
        if table is ApiKey:
            field, start = "prefix", id.removeprefix("bl_").partition("_")[0]
        pages = admin.site.get_model_admin(table)
        if len(start) >= SHORT_ID and pages.has_view_or_change_permission(request):
            rows = pages.get_queryset(request).filter(**{f"{field}__startswith": start})[:2]
            if len(rows) == 1:
                return rows[0]
    return None


def _listed(request: HttpRequest, model: str) -> dict[str, Any]:
    code, may_see = request.GET.get("code", ""), reach_of(request.user).may_use
    try:
        failures = recent_failures(may_see, model, code)
        return {"failures": failures, "code": code, "codes": failing_codes(may_see, model)}
    except REDIS_ERRORS as error:
        return {"trouble": unavailable(error)}
