"""Serves a model's Versions page, which sorts by metrics and params, and lines versions up."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from batchline.core.metadata import write_value
from registry.admin.pages import page, render
from registry.models import ModelVersion, RegisteredModel
from registry.queries.ranking import Measure, measures, sort_by, varies

_PER_PAGE = 50
# Of metrics, and of params.
_MOST_COLUMNS = 6
MOST_COMPARED = 10


class Shown(NamedTuple):
    """A value in a table: short enough for its cell, and whole for the cell's tooltip."""

    text: str
    whole: str


@page("registry/registeredmodel/<int:pk>/versions/", "model_versions", "registry.view_modelversion")
def versions_view(request: HttpRequest, pk: int) -> HttpResponse:
    """List the versions in the order of `?sort=`, such as `-metrics.auc`, or else newest first."""
    model = get_object_or_404(RegisteredModel, pk=pk)
    versions = list(ModelVersion.brief().filter(model=model).order_by("-number"))
    metrics, params = measures(versions, "metrics"), measures(versions, "params")
    # Of an estimator's many params, those that differ are the ones that tell versions apart.
    telling = [each for each in params if varies(versions, each)] or params
    columns = metrics[:_MOST_COLUMNS] + telling[:_MOST_COLUMNS]
    sort = request.GET.get("sort", "")
    descending = sort.startswith("-")
    by = next((each for each in metrics + params if str(each) == sort.removeprefix("-")), None)
    if by:
        versions = sort_by(versions, by, descending)
        columns = columns if by in columns else [by, *columns]
    shown = Paginator(versions, _PER_PAGE).get_page(request.GET.get("page"))
    return render(
        request,
        "admin/registry/versions.html",
        "Versions",
        model=model,
        tab="versions",
        shown=shown,
        rows=[(version, cells(version, columns)) for version in shown],
        columns=columns,
        choices=[("Metrics", sorted(metrics)), ("Params", sorted(params))],
        hidden_columns=len(metrics) + len(params) - len(columns),
        by=by,
        descending=descending,
    )


def cells(version: ModelVersion, columns: Sequence[Measure]) -> list[Shown | None]:
    return [_shown(each.of(version)) if each.is_set(version) else None for each in columns]


def side_by_side(versions: Sequence[ModelVersion]) -> dict[str, Any]:
    """Return groups of rows, each with a label, a cell for each version, and whether they differ.

    The params that the versions share are set apart, since an estimator has dozens.
    """

    def rows(kind: str) -> list[tuple[str, list[Shown | None], bool]]:
        return [
            (each.name, [cells(version, [each])[0] for version in versions], varies(versions, each))
            for each in sorted(measures(versions, kind))
        ]

    def fact(label: str, read: Callable[[ModelVersion], object]) -> tuple[str, list[Any], bool]:
        texts = [str(read(version) or "") for version in versions]
        return label, [Shown(t[:200], t) if t else None for t in texts], len(set(texts)) > 1

    tags = sorted({name for version in versions for name in version.tags})
    params = rows("params")
    about = [
        fact("Description", lambda each: each.description),
        fact("Runtime", lambda each: each.config.runtime),
        fact("Files", lambda each: each.artifact and str(each.artifact)[:19]),
        fact("Registered", lambda each: f"{each.created_at:%Y-%m-%d %H:%M}"),
        fact("By", lambda each: each.created_by),
    ]
    return {
        "groups": {
            "Metrics": rows("metrics"),
            "Params": [row for row in params if row[2]],
            "Tags": [fact(name, _tag_reader(name)) for name in tags],
            "About": [row for row in about if any(row[1])],
        },
        "shared": [(name, values[0]) for name, values, differs in params if not differs],
    }


def _tag_reader(name: str) -> Callable[[ModelVersion], object]:
    return lambda version: name in version.tags and (version.tags[name] or "set")


def _shown(value: Any) -> Shown:
    whole = value if isinstance(value, str) and value else write_value(value) or '""'
    return Shown(f"{value:.6g}" if isinstance(value, float) else whole[:200], whole[:2000])
