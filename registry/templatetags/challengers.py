"""Provides the data and filters for the admin's panels of canaries, shadows and comparisons."""

import json
import math
from typing import Any

from django import template

from batchline.core.errors import Unavailable
from batchline.core.formatting import NOTHING
from registry.models import Alias, AliasMove, Challenger, ModelVersion, RegisteredModel
from registry.releases import evidence

register = template.Library()


@register.simple_tag
def challengers_of(model: RegisteredModel) -> list[tuple[Alias, evidence.ChallengerData]]:
    rows = Challenger.objects.filter(alias__model=model).order_by("alias__name", "kind")
    rows = rows.select_related("alias__model", "alias__version", "version")
    return [(row.alias, evidence.describe_challenger(row)) for row in rows]


@register.simple_tag
def latest_trial(alias: Alias, candidate: ModelVersion) -> AliasMove | None:
    """Return the newest history entry about this challenger and the alias's current champion."""
    moves = AliasMove.objects.filter(model=alias.model_id, alias=alias.name).order_by("pk")
    return moves.filter(challenger=candidate.number, to_number=alias.version.number).last()


@register.simple_tag
def comparison_of(alias: Alias, candidate: ModelVersion) -> dict[str, Any]:
    """Return the comparison as `found` or, if Redis cannot be reached, the error as `problem`.

    `running` lists the kinds of challenger that the candidate now is.
    """
    running = list(alias.challengers.filter(version=candidate).values_list("kind", flat=True))
    try:
        return {"running": running, "found": evidence.compare(alias.version, candidate)}
    except Unavailable as error:
        return {"running": running, "problem": str(error)}


@register.filter
def figure(value: float | None, unit: str = "") -> str:
    """Format a number. Unlike the filter `amount`, this keeps the digits of a tiny value."""
    if value is None:
        return NOTHING
    if unit == "%" and 99.9 < value < 100:
        # Round down, so that nearly 100% does not show as 100%.
        value = math.floor(value * 10) / 10
    return f"{value:,.0f}{unit}" if 100 <= value < 1e9 else f"{value:.3g}{unit}"


@register.filter
def total(counts: dict[str, int]) -> int:
    return sum(counts.values())


@register.filter
def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@register.filter
def pairs(outputs: dict[str, str] | None) -> list[tuple[str, str]]:
    """Return a dict's items. In a template, `.items` would give an output named "items"."""
    return list((outputs or {}).items())
