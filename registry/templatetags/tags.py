"""Provides the template filter that lists a model's or version's tags."""

from django import template

register = template.Library()


@register.filter
def pairs(tags: dict[str, str]) -> list[tuple[str, str]]:
    """Return the tags, sorted. In a template, `tags.items` would give a tag named "items"."""
    return sorted(tags.items())
