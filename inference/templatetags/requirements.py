"""Renders both versions' metrics, and the requirements' verdicts, on the pages of a move."""

from typing import Any

from django import template

from batchline.core.errors import BatchlineError
from batchline.core.releases.requirements import LOWER_IS_BETTER
from inference.quality.requirements.checks import Asker, DifferenceData, check, shared_datasets
from registry.admin.pages import who
from registry.models import ModelVersion

register = template.Library()

_DECIDERS = ("registry.change_alias", "registry.approve_aliasmove")


@register.inclusion_tag("admin/inference/parts/assessments.html", takes_context=True)
def assessments_panel(
    context: template.RequestContext, alias: str, candidate: ModelVersion
) -> dict[str, Any]:
    """Show what is stored. For a user who may decide the move, also start what is missing."""
    request = context.request
    may_start = any(map(request.user.has_perm, _DECIDERS))
    try:
        asker = Asker(who(request)) if may_start else None
        found = check(candidate, alias, asker, shared_datasets(candidate, alias))
    except BatchlineError as error:
        return {"problem": str(error)}
    move = context.get("move")
    return {
        "found": found,
        "may_start": may_start,
        "is_rollback": move and move.is_rollback,
        "perms": context["perms"],
    }


@register.filter
def trend(metric: DifferenceData) -> str:
    """Return "better" or "worse" if the whole interval says so, and otherwise ""."""
    low, high = metric["interval"] or (0, 0)
    if low <= 0 <= high:
        return ""
    return "better" if (high < 0) == (metric["name"] in LOWER_IS_BETTER) else "worse"
