"""Renders the metrics from feedback, in tables and beside a canary or a shadow."""

from collections.abc import Mapping
from typing import Any

from django import template

from batchline.core.formatting import NOTHING
from inference.quality.feedback.describe import describe_quality
from registry.models import RegisteredModel

register = template.Library()


@register.filter
def metric(metrics: Mapping[str, float], name: str) -> str:
    """Format one of some metrics, which may be undefined."""
    return f"{metrics[name]:.4g}" if name in metrics else NOTHING


@register.inclusion_tag("admin/inference/feedback/sides.html")
def quality_sides(one: Mapping[str, Any] | None) -> dict[str, Any]:
    """Show both sides of a canary or a shadow."""
    sides = [one["champion"], one["challenger"]] if one else []
    metrics = dict.fromkeys(name for side in sides for name in side["metrics"])
    return {"one": one, "sides": sides, "metrics": list(metrics)}


@register.simple_tag
def challenger_quality(
    model: RegisteredModel, kind: str, alias: str, champion: int, challenger: int
) -> Mapping[str, Any] | None:
    """Return the metrics of a running canary, or of a shadow, if either side has labelled items."""
    for one in describe_quality(model)["challengers"]:
        versions = one["champion"]["version"], one["challenger"]["version"]
        is_current = one["alias"] in (alias, None) and not one["until"]
        if (one["kind"], versions) == (kind, (champion, challenger)) and is_current:
            return one
    return None
