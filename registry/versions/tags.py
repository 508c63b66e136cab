"""Sets and filters by tags: short named texts on a model or a version, such as team=search."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from django.db import transaction
from django.db.models import QuerySet

from batchline.core.errors import NotFound
from batchline.core.metadata import check_count, plain_tags
from registry.models import ModelVersion, RegisteredModel

Tagged = TypeVar("Tagged", RegisteredModel, ModelVersion)
Tags = Mapping[str, str | None]


@transaction.atomic
def set_tags(row: Tagged, changes: Tags, replace: bool = False) -> None:
    """Set tags on a row. A value of None removes a tag; others stay, unless `replace` is set."""
    changes = plain_tags(changes)
    rows = type(row).objects.filter(pk=row.pk)
    before = rows.select_for_update().values_list("tags", flat=True).first()
    if before is None:
        raise NotFound(f"{row} was deleted")
    merged = ({} if replace else before) | dict(changes)
    tags = {name: value for name, value in sorted(merged.items()) if value is not None}
    check_count(tags, "tags")
    rows.update(tags=tags)
    row.tags = tags


def parse_tags(lines: Iterable[str]) -> dict[str, str]:
    """Parse lines of `name=value`. A name alone has an empty value; blank lines are skipped."""
    pairs = (line.partition("=") for line in lines if line.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}


def with_tags(rows: QuerySet[Tagged], wanted: Sequence[str]) -> QuerySet[Tagged]:
    """Keep the rows that have every wanted `name=value`. A name alone matches any value."""
    if not wanted:
        return rows
    # In Python, since databases disagree on JSON keys and values that look like numbers.
    pairs = [text.partition("=") for text in wanted]
    found = [
        pk
        for pk, tags in rows.values_list("pk", "tags")
        if all(tags.get(name) == value if equals else name in tags for name, equals, value in pairs)
    ]
    return rows.filter(pk__in=found)
