"""Edits and deletes models and versions."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import transaction
from msgspec.structs import replace

from batchline.core.config.options import to_data
from batchline.core.config.version_config import EDITABLE, Example, VersionConfig, parse_config
from batchline.core.data.checks import check_parameters, fit_row, listed
from batchline.core.data.generation import takes
from batchline.core.data.signature import Signature
from batchline.core.errors import Conflict, InvalidConfig, InvalidInput, NotFound
from batchline.core.metadata import Registration, VersionMetadata
from registry.artifacts import version_files
from registry.models import AliasMove, Artifact, ModelVersion, Optimization, RegisteredModel
from registry.releases import history
from registry.releases.aliases import expire_moves
from registry.signals import deleting
from registry.teams import ownership
from registry.teams.reach import EVERYTHING, Reach
from registry.versions import optimizations, other_names
from registry.versions.checks import check_version
from registry.versions.choices import after_edit
from registry.versions.lineage import set_parent
from registry.versions.metadata import set_metadata
from registry.versions.pipelines import pipelines_needing
from registry.versions.pools import queued_work, why_unserved
from registry.versions.publish import add_version
from registry.versions.samples import inherited_sample
from registry.versions.tags import Tags, set_tags


def changed_config(config: VersionConfig, changes: Mapping[str, Any]) -> VersionConfig:
    """Return `config` with `changes` applied.

    Each key is replaced whole, except `batching` and `log`, whose keys are merged. None resets a
    key.
    """
    data = to_data(config) | dict(changes)
    for name in ("batching", "log"):
        if isinstance(changes.get(name), dict):
            merged = (to_data(getattr(config, name)) or {}) | changes[name]
            data[name] = {key: value for key, value in merged.items() if value is not None}
    return parse_config(data)


@transaction.atomic
def edit_model(
    model: RegisteredModel,
    description: str | None = None,
    tags: Tags | None = None,
    add_other_names: Sequence[str] = (),
    remove_other_names: Sequence[str] = (),
    edited_by: str = "",
    team: str | None = None,
    shared_with: Sequence[str] | None = None,
    reach: Reach = EVERYTHING,
) -> RegisteredModel:
    """Change a model's description, tags, other names, team and sharing. None changes nothing."""
    if add_other_names or remove_other_names:
        other_names.change_other_names(model, edited_by, add_other_names, remove_other_names, reach)
    if team is not None or shared_with is not None:
        ownership.change_team(model, reach, edited_by, team, shared_with)
    if description is not None:
        model.set_description(description)
    if tags:
        set_tags(model, tags)
    return model


@transaction.atomic
def edit_version(
    version: ModelVersion,
    changes: Mapping[str, Any],
    *,
    trust_code: bool,
    edited_by: str,
    reach: Reach = EVERYTHING,
    as_new: bool = False,
    metadata: VersionMetadata | None = None,
    parent: str | None = None,
) -> ModelVersion:
    """Apply `changes`, which are keys of a config, and return the version that has them.

    If only EDITABLE keys differ, the version is edited in place. Otherwise, or with `as_new`, a
    new pending version is made on the same files. `metadata` and `parent` are set on the version
    that is returned.
    """
    row = _locked(version)
    if changes or as_new or (metadata is None and parent is None):
        row = _with_config(row, changes, as_new, trust_code, edited_by, reach)
    if metadata is not None:
        set_metadata(row, metadata)
    if parent is not None:
        set_parent(row, parent, reach)
    return row


def _with_config(
    row: ModelVersion,
    changes: Mapping[str, Any],
    as_new: bool,
    trust_code: bool,
    edited_by: str,
    reach: Reach,
) -> ModelVersion:
    if row.artifact is None:
        raise Conflict(f"{row} failed and has no files; register them again")
    before = row.config
    config = changed_config(before, changes)
    differ = {
        key for key in config.__struct_fields__ if getattr(config, key) != getattr(before, key)
    }
    choices = after_edit(row, config)
    if as_new or differ - EDITABLE:
        config = check_version(config, row.artifact.paths, trust_code)
        return add_version(
            row.model.name,
            row.artifact,
            config,
            trust_code,
            edited_by,
            reach,
            str(row),
            Registration(params=row.params, sample=inherited_sample(row, config)),
            choices=replace(choices, edited_from=row.uid),
        )
    if "examples" in differ:
        _check_examples(row, config)
    if "log" in differ and config.log and config.log.exclude and not _is_ready(row):
        raise Conflict(f"the inputs of {row} are not known until it is ready", "log.exclude")
    if differ & {"varying_outputs", "log"} and _is_ready(row):
        check_names(config, row.inspection.caller_signature)
    if "pool" in differ:
        _check_pool(row, config.pool)
    row.config, row.chosen_json = config, choices.as_json()
    row.save(update_fields=["config_json", "chosen_json", "pool"])
    return row


def check_names(config: VersionConfig, signature: Signature) -> None:
    """Raise InvalidConfig if a config names an input or an output that callers do not know."""
    for place, names, kind, specs in (
        ("varying_outputs", config.varying_outputs, "output", signature.outputs),
        ("log.exclude", config.log.exclude if config.log else (), "input", signature.inputs),
    ):
        known = [spec.name for spec in specs]
        for index, name in enumerate(names):
            if name not in known:
                problem = f"unknown {kind} {name!r:.80}; expected {listed(known)}"
                raise InvalidConfig(problem, f"{place}[{index}]")
    chat = {"messages", "conversation"}
    left_out = chat.intersection(config.log.exclude if config.log else ())
    if len(left_out) == 1 and chat <= signature.input_names and takes(signature, "prompt"):
        problem = "a chat comes as `messages` or as `conversation`, so name both"
        raise InvalidConfig(problem, "log.exclude")


def _is_ready(version: ModelVersion) -> bool:
    return version.status == ModelVersion.Status.READY


def version_needed_by(version: ModelVersion) -> list[str]:
    """List, in words, what prevents the deletion of this version."""
    users = [f"the alias {alias.name}" for alias in version.aliases.order_by("name")]
    users += pipelines_needing(version.model.name, version.number)
    users += [str(challenger) for challenger in version.challenges.all()]
    return users + _active_users(version.model, version.number)


def model_needed_by(model: RegisteredModel) -> list[str]:
    """List, in words, what prevents the deletion of this model. Unprotected aliases do not."""
    users = [f"the protected alias {alias.name}" for alias in model.aliases.filter(protected=True)]
    return users + pipelines_needing(model.name) + _active_users(model, None)


@transaction.atomic
def delete_version(version: ModelVersion) -> None:
    """Delete a version, and its files unless another has them. Raise Conflict if it is needed."""
    row = _locked(version)
    _refuse_if_needed(row, version_needed_by(row))
    _delete(row, [row.artifact] if row.artifact else [])


@transaction.atomic
def delete_model(model: RegisteredModel, deleted_by: str = "") -> None:
    """Delete a model with its versions, files and aliases, and archive its history.

    Raise Conflict if anything needs it.
    """
    RegisteredModel.lock(model.pk)
    _refuse_if_needed(model, model_needed_by(model))
    history.archive(model, deleted_by)
    other_names.record_deletion(model, deleted_by)
    ownership.retire_name(model)
    _delete(model, list(Artifact.objects.filter(versions__model=model).distinct()))


def _refuse_if_needed(row: ModelVersion | RegisteredModel, users: list[str]) -> None:
    if users:
        raise Conflict(f"{row} cannot be deleted: it is needed by {' and '.join(users)}")


def _delete(row: ModelVersion | RegisteredModel, artifacts: list[Artifact]) -> None:
    optimizations.end(row.optimizations.all(), Optimization.Status.FAILED, f"{row} was deleted")
    row.delete()
    for artifact in artifacts:
        version_files.delete_if_unused(artifact)


def _active_users(model: RegisteredModel, number: int | None) -> list[str]:
    """List the moves, jobs and queued items that use a version or, with None, any version."""
    users = [
        f"a move of {move.alias} that "
        + ("awaits approval" if move.status == AliasMove.Status.AWAITING else "is under way")
        for move in _open_moves(model, number)
    ]
    for _, reported in deleting.send(RegisteredModel, model=model, number=number):
        users += reported or ()
    return users + queued_work(model.name, number)


def _open_moves(model: RegisteredModel, number: int | None) -> list[AliasMove]:
    expire_moves()
    moves = model.moves.filter(status__in=AliasMove.OPEN)
    return [move for move in moves if number in (None, move.candidate)]


def _locked(version: ModelVersion) -> ModelVersion:
    RegisteredModel.lock(version.model_id)
    row = ModelVersion.objects.select_related("model", "artifact").filter(pk=version.pk).first()
    if row is None:
        raise NotFound(f"{version} was deleted")
    return row


def _check_examples(version: ModelVersion, config: VersionConfig) -> None:
    if version.status != ModelVersion.Status.READY:
        raise Conflict(f"{version} is being tried with its examples; edit them once it is ready")
    signature = version.inspection.caller_signature
    for index, example in enumerate(config.examples):
        _check_example(signature, example, f"examples[{index}]")


def _check_example(signature: Signature, example: Example, place: str) -> None:
    part = "inputs."
    try:
        fit_row(signature.inputs, signature.respell(example.inputs), InvalidInput)
        part = ""
        check_parameters(signature, example.parameters)
        part = "outputs."
        # An example may name only some of the outputs.
        named = [spec for spec in signature.outputs if spec.name in example.outputs]
        known = len(named) == len(example.outputs)
        fit_row(named if known else signature.outputs, example.outputs, InvalidInput)
    except InvalidInput as error:
        raise InvalidConfig(error.message, f"{place}.{part}{error.path}") from None


def _check_pool(version: ModelVersion, pool: str) -> None:
    for move in _open_moves(version.model, version.number):
        if move.status in AliasMove.UNDER_WAY:
            raise Conflict(f"wait for a move of {move.alias} that is under way", "pool")
    if (version.aliases.exists() or version.challenges.exists()) and (reason := why_unserved(pool)):
        raise Conflict(f"an alias points at {version}, and {reason}", "pool")
