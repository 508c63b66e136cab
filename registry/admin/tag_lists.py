"""Shows tags in the admin's lists of models and of versions, and filters those lists by them."""

from collections import Counter
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string

from registry.models import ModelVersion, RegisteredModel
from registry.versions.tags import with_tags

_OFFERED = 12
_SHOWN = 3


class TagFilter(admin.SimpleListFilter):
    """Keeps the rows that have each `?tag=name=value`. It offers the commonest tags."""

    title = "tag"
    parameter_name = "tag"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        rows = model_admin.within_reach(request, model_admin.model.objects.order_by())
        model = request.GET.get("model__id__exact", "")
        if model.isdecimal() and len(model) < 10 and rows.model is ModelVersion:
            rows = rows.filter(model=model)
        counts = Counter(
            f"{name}={value}"
            for tags in rows.values_list("tags", flat=True)
            for name, value in tags.items()
        )
        common = sorted(counts, key=lambda tag: (-counts[tag], tag))[:_OFFERED]
        offered = sorted({*common, *request.GET.getlist("tag")})
        return [(tag, tag.removesuffix("=")) for tag in offered]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return with_tags(queryset, request.GET.getlist("tag"))


@admin.display(description="tags", empty_value="")
def tags_column(row: RegisteredModel | ModelVersion) -> str:
    """Return a row's first tags, each as a link to the rows that have it."""
    tags = sorted(row.tags.items())
    url = f"admin:registry_{row._meta.model_name}_changelist"
    context = {"tags": tags[:_SHOWN], "more": len(tags[_SHOWN:]), "list": url}
    return render_to_string("admin/registry/parts/tags.html", context)
