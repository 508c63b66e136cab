from django import template

register = template.Library()


@register.filter
def pairs(tags: dict[str, str]) -> list[tuple[str, str]]:
    """In a template, `tags.items` would give the value of a tag that is named items."""
    return sorted(tags.items())
