"""Provides the panels that show versions' metrics and params."""

from collections.abc import Iterable
from typing import Any

from django import template

from registry.admin.version_tables import MOST_COMPARED, cells, side_by_side
from registry.models import Alias, ModelVersion, RegisteredModel
from registry.queries.ranking import measures

register = template.Library()

_OVERVIEW_METRICS = 3


@register.inclusion_tag("admin/registry/parts/side_by_side.html", takes_context=True)
def side_by_side_panel(
    context: Any,
    model: RegisteredModel,
    alias: Alias | None = None,
    candidate: ModelVersion | None = None,
) -> dict[str, Any]:
    """Compare the versions that `?v=` names, or else the champion and the challenger.

    Without those, compare the newest two.
    """
    numbers = [int(n) for n in context.request.GET.getlist("v") if n.isdecimal() and len(n) < 10]
    if not numbers and alias and candidate:
        numbers = [alias.version.number, candidate.number]
    rows = model.versions.select_related("model", "artifact").prefetch_related("aliases")
    found = {row.number: row for row in rows.filter(number__in=numbers[:MOST_COMPARED])}
    versions = [found[number] for number in dict.fromkeys(numbers) if number in found]
    versions = versions or [*rows.order_by("-number")[:2]][::-1]
    left_out = len(numbers) > MOST_COMPARED
    return {"model": model, "versions": versions, "left_out": left_out, **side_by_side(versions)}


@register.simple_tag
def with_metrics(versions: Iterable[ModelVersion]) -> dict[str, Any]:
    """Return the `columns` of the most common metrics, and `rows` of a version and its cells."""
    columns = measures(versions := list(versions), "metrics")[:_OVERVIEW_METRICS]
    return {"columns": columns, "rows": [(each, cells(each, columns)) for each in versions]}


@register.simple_tag
def values_of(version: ModelVersion, kind: str) -> list[tuple[str, Any]]:
    """Return a version's "metrics" or "params", as sorted pairs of a name and a cell."""
    columns = sorted(measures([version], kind))
    return list(zip((each.name for each in columns), cells(version, columns), strict=True))
