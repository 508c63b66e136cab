"""Records and reports where a version came from, and what was made from it."""

from collections.abc import Callable
from typing import TypedDict

from batchline.core.errors import BadRequest
from batchline.core.names import parse_ref
from registry.models import ModelVersion
from registry.teams.reach import EVERYTHING, Reach
from registry.versions.pipelines import pipelines_using
from registry.versions.resolve import find_version

_MAX_CHILDREN = 1000


class Lineage(TypedDict):
    """The source of a version's files, and the versions that it is related to."""

    source: str | None
    digest: str | None
    parent: str | None
    children: list[str]
    # A pipeline's steps, as its manifest names them or as they are pinned.
    steps: list[str]
    # The pipelines that call it, by number or through an alias.
    used_by: list[str]


def lineage_of(version: ModelVersion, may_see: Callable[[str], bool] = bool) -> Lineage:
    """Return a version's lineage, without children and pipelines that `may_see` does not allow."""
    artifact, graph = version.artifact, version.inspection.graph
    children = ModelVersion.objects.filter(parent=str(version)).order_by("pk")[:_MAX_CHILDREN]
    targets: set[str | int] = {version.number, *version.aliases.values_list("name", flat=True)}
    users = pipelines_using(version.model.name, targets)
    return {
        "source": artifact.source if artifact else None,
        "digest": str(artifact) if artifact else None,
        "parent": version.parent or None,
        "children": [
            f"{name}@{number}"
            for name, number in children.values_list("model__name", "number")
            if may_see(name)
        ],
        "steps": graph.refs if graph else [],
        "used_by": [str(pipeline) for pipeline in users if may_see(pipeline.model)],
    }


def set_parent(version: ModelVersion, ref: str, reach: Reach = EVERYTHING) -> None:
    """Record which version this one was made from, as by fine-tuning. An empty `ref` clears it."""
    name = ""
    if ref:
        parsed = parse_ref(ref)
        reach.check_model(parsed.model)
        parent = find_version(parsed)
        # This also rules out cycles.
        if parent.pk >= version.pk:
            raise BadRequest(f"{parent} was not registered before {version}", "parent")
        name = str(parent)
    ModelVersion.objects.filter(pk=version.pk).update(parent=name)
    version.parent = name
