"""Renders the panels of the admin's home page, and the traffic panel of a model's page."""

from typing import Any

from django import template
from django.core.paginator import Paginator
from django.urls import reverse

from batchline.store.connection import REDIS_ERRORS
from batchline.store.telemetry.series import RINGS, Period
from inference.admin.charts import charts
from inference.observability.overview import overview
from inference.observability.problems import Problem
from inference.observability.traffic import sees_all, series
from registry.models import RegisteredModel
from registry.teams.reach import reach_of

register = template.Library()

_MODELS_A_PAGE = 50


@register.inclusion_tag("admin/inference/parts/overview.html", takes_context=True)
def overview_panels(context: template.RequestContext) -> dict[str, Any]:
    reach = reach_of(context.request.user)
    facts = overview(sees_all if reach.everything else reach.may_use)
    ids = dict(RegisteredModel.objects.values_list("name", "pk"))
    page = Paginator(facts["models"], _MODELS_A_PAGE).get_page(context.request.GET.get("page"))
    items = sum(model["traffic"]["items"] for model in facts["models"])
    errors = sum(model["traffic"]["errors"] for model in facts["models"])
    return {
        "perms": context["perms"],
        "minutes": facts["window_seconds"] // 60,
        "problems": [(problem, _remedy_url(problem, ids)) for problem in facts["problems"]],
        "page": page,
        "models": [(model, ids.get(model["name"])) for model in page],
        "workers": facts["workers"],
        "pools": facts["pools"],
        "rate": sum(model["traffic"]["items_per_second"] for model in facts["models"]),
        "error_rate": errors / items if items else None,
        "queued": sum(model["queued_items"] for model in facts["models"]),
    }


@register.inclusion_tag("admin/inference/parts/traffic.html", takes_context=True)
def traffic_panel(context: template.RequestContext, model: RegisteredModel) -> dict[str, Any]:
    query = context.request.GET
    asked = [period for period in RINGS if period == query.get("period")]
    period: Period = asked[0] if asked else "hour"
    number = query.get("version", "")[:9]
    try:
        found = series(model.name, period, int(number) if number.isdecimal() else None)
    except REDIS_ERRORS:
        return {}
    return {"series": found, "charts": charts(found), "periods": list(RINGS)}


def _remedy_url(problem: Problem, ids: dict[str, int]) -> str:
    """Return the URL of the admin page on which to deal with a problem, or ""."""
    if problem["kind"] == "deliveries":
        return reverse("admin:registry_delivery_changelist") + "?status__exact=failed"
    if (pk := ids.get(problem["model"] or "")) is None:
        return ""
    own = {"failures": "model_failures", "drift": "model_drift"}
    page = own.get(problem["kind"], "registry_registeredmodel_change")
    return reverse(f"admin:{page}", args=[pk])
