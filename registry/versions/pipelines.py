"""Saves, plans and pins pipelines, and finds the changes that would break one."""

from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from batchline.core.config.runtime_kinds import choose_model
from batchline.core.errors import BatchlineError, Conflict, Forbidden, InvalidConfig
from batchline.core.names import Ref, parse_ref
from batchline.core.pipelines.graph import PINNED_FORMAT, Graph
from batchline.core.pipelines.manifest import MAX_MANIFEST_BYTES, read_manifest
from batchline.core.pipelines.plan import Plan, complete, make_plan
from batchline.core.versions import Version
from registry.artifacts.version_files import local_folder
from registry.models import ModelVersion, RegisteredModel
from registry.teams.consent import check_consent, has_consent, stranger
from registry.teams.reach import EVERYTHING, Reach
from registry.versions.resolve import find_version, resolve


def complete_pipeline(row: ModelVersion, reach: Reach = EVERYTHING) -> None:
    """Give a new, unsaved pipeline its graph and its signature, or raise InvalidConfig."""
    assert row.artifact
    _, file = choose_model(row.config, row.artifact.paths)
    with (local_folder(row.artifact) / file).open("rb") as manifest:
        graph, notes = read_manifest(manifest.read(MAX_MANIFEST_BYTES + 1), row.model.name)
    names = {ref.model for ref in _refs(graph)}
    # Otherwise a key could reach any model, by making it a step of one that it may use.
    for name in sorted(names):
        Reach(models=reach.models).check_model(name)
        check_consent(row.model.name, name, Forbidden)
    RegisteredModel.lock_each(RegisteredModel.objects.filter(name__in=names))
    version = complete(row.snapshot(), graph, notes, lambda _, ref: resolve(ref))
    row.config, row.inspection = version.config, version.inspection


def plan_of(version: Version, pinned: Mapping[str, str] | None = None) -> Plan:
    """Return a pipeline's plan, with each step resolved to a version.

    Steps resolve as they do now, unless `pinned` gives the `steps` of an earlier plan. Raise
    Conflict if a step is no longer shared with the pipeline that names it.
    """
    models = {"": version.model}

    def find(path: str, ref: Ref) -> Version:
        ref = parse_ref(pinned[path]) if pinned else ref
        models[path] = ref.model
        check_consent(models[path.rpartition("/")[0]], ref.model, Conflict)
        return resolve(ref)

    try:
        return make_plan(version, find)
    except InvalidConfig as error:
        raise Conflict(f"the pipeline {version} cannot run: {error}") from error


def current_plan(model: str, number: int, pinned: tuple[tuple[str, str], ...] = ()) -> Plan:
    """Return the result of `plan_of`, from hashable arguments that can be a cache's key."""
    return plan_of(resolve(Ref(model, number)), dict(pinned))


def pin_pipeline(row: ModelVersion) -> None:
    """Fix a pipeline's steps, for good, to the versions that they resolve to now.

    A model, or a pipeline that is pinned already, is left alone. The caller must hold the lock of
    the version's model.
    """
    graph = row.inspection.graph
    if graph is None or graph.pins:
        return
    steps = plan_of(row.snapshot()).steps
    names = {parse_ref(ref).model for ref in steps.values()}
    RegisteredModel.lock_each(RegisteredModel.objects.filter(name__in=names))
    # This raises if a step was deleted before its model was locked.
    plan_of(row.snapshot(), steps)
    pinned = replace(graph, pins=steps, format=PINNED_FORMAT)
    row.inspection = replace(row.inspection, graph=pinned)
    row.save(update_fields=["findings_json"])


def pipelines_needing(model: str, target: str | int | None = None) -> list[str]:
    """List, in words, the pipelines that call this alias or version number of a model.

    With no `target`, list the pipelines of other models that call any of its versions. Another
    team's pipeline is not named, and does not count once it has lost a step's consent.
    """
    users = []
    for version, graph in _pipelines():
        calls = any(ref.model == model and target in (None, ref.target) for ref in _refs(graph))
        if calls and (target is not None or version.model != model):
            if not (unnamed := stranger(version.model, model)):
                users.append(f"the pipeline {version}")
            elif all(has_consent(version.model, step) for step in _named(graph)):
                users.append(unnamed)
    return list(dict.fromkeys(users))


def calls_without_consent(model: str) -> set[tuple[str, str]]:
    """Return each pipeline and step that lack consent, where either is of this model."""
    return {
        (str(version), step)
        for version, graph in _pipelines()
        for step in _named(graph)
        if model in (version.model, step) and not has_consent(version.model, step)
    }


def pipelines_using(model: str, targets: Collection[str | int]) -> list[Version]:
    """Return the pipelines that call any of these aliases or version numbers of a model."""
    return [
        version
        for version, graph in _pipelines()
        if any(ref.model == model and ref.target in targets for ref in _refs(graph))
    ]


def refuse_if_needed(model: str, alias: str) -> None:
    """Raise Conflict if a pipeline calls this alias."""
    if users := pipelines_needing(model, alias):
        raise Conflict(f"{model}@{alias} cannot be removed: it is needed by {' and '.join(users)}")


def why_move_breaks(model: str, alias: str, number: int) -> str:
    """Return how a pipeline would break with the alias at that version, or "" if none would."""
    moved = Ref(model, alias)

    def find(_: str, ref: Ref) -> Version:
        return resolve(Ref(model, number) if ref == moved else ref)

    # An inner pipeline keeps its signature, so only depth and size can break the ones around it.
    pipelines = list(_pipelines())
    users = [version for version, graph in pipelines if moved in _refs(graph)]
    if users and find_version(Ref(model, number)).inspection.graph:
        users += [version for version, graph in pipelines if moved not in _refs(graph)]
    for version in users:
        try:
            make_plan(version, find)
        except BatchlineError as error:
            # One that cannot run anyway, as after an end of sharing, holds nobody up.
            if not _can_run(version):
                continue
            unnamed = stranger(version.model, model)
            return f"that would break {unnamed or f'the pipeline {version}: {error}'}"
    return ""


def _can_run(version: Version) -> bool:
    try:
        return bool(plan_of(version))
    except Conflict:
        return False


def _named(graph: Graph) -> set[str]:
    """Return the models that a manifest itself names, without those of inner pipelines."""
    return {parse_ref(step.ref).model for step in graph.steps}


def _refs(graph: Graph) -> list[Ref]:
    return [parse_ref(ref) for ref in graph.refs]


def _pipelines() -> Iterator[tuple[Version, Graph]]:
    """Yield every ready or pending pipeline. The text filter only narrows the search."""
    rows = ModelVersion.objects.filter(findings_json__contains='"graph":').select_related("model")
    for row in rows.exclude(status=ModelVersion.Status.FAILED).order_by("model__name", "number"):
        version = row.snapshot()
        if version.inspection.graph:
            yield version, version.inspection.graph
