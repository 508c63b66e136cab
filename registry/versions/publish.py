"""Creates versions, and marks them ready or failed once a worker has tried them.

The admin, the management API and the CLI all create versions through this module.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import msgspec
from django.db import transaction
from msgspec.structs import replace

from batchline.core.config.environment import Lock
from batchline.core.config.options import to_data
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BadRequest, Conflict
from batchline.core.metadata import Registration
from batchline.core.names import check_name
from batchline.core.versions import InspectionResult
from registry.artifacts import version_files
from registry.models import Artifact, ModelVersion, RegisteredModel, VersionCounter
from registry.models.fields import storable
from registry.releases.aliases import set_first_live
from registry.teams.reach import EVERYTHING, Reach
from registry.versions import samples
from registry.versions.checks import check_version
from registry.versions.choices import Choices, new_choices
from registry.versions.metadata import FIELDS, check_metadata, set_metadata
from registry.versions.other_names import get_or_create_model
from registry.versions.pipelines import complete_pipeline


@transaction.atomic
def create_model(
    name: str, description: str = "", team: str = "", reach: Reach = EVERYTHING
) -> RegisteredModel:
    """Create a model that has no version yet. Registering a version also creates its model."""
    model, created = get_or_create_model(check_name(name, "model"), reach, team)
    if not created:
        raise Conflict(f"a model named {name!r} exists")
    model.set_description(description)
    return model


def create_version(
    name: str,
    folder: Path,
    config: VersionConfig,
    *,
    trust_code: bool = False,
    created_by: str = "",
    source: str = "",
    progress: Callable[[int], object] | None = None,
    reach: Reach = EVERYTHING,
    registration: Registration = Registration(),  # noqa: B008 (it is frozen)
) -> ModelVersion:
    """Store `folder` as the next version of `name`, pending until a worker tries it.

    If `registration` allows it, return the version that was registered in the same way instead.
    """
    check_name(name, "model")
    check_metadata(registration)
    choices = new_choices(config, source, registration)
    config = check_version(config, version_files.list_files(folder), trust_code)
    artifact = version_files.store_folder(folder, source, progress)
    try:
        if registration.digest not in ("", str(artifact)):
            problem = f"expected {registration.digest}, but the files that came have {artifact}"
            raise BadRequest(problem, "digest")
        return add_version(
            name, artifact, config, trust_code, created_by, reach, "", registration, choices
        )
    finally:
        version_files.delete_if_unused(artifact)


@transaction.atomic
def add_version(
    name: str,
    artifact: Artifact,
    config: VersionConfig,
    trusted: bool,
    created_by: str,
    reach: Reach = EVERYTHING,
    parent: str = "",
    registration: Registration = Registration(),  # noqa: B008 (it is frozen)
    choices: Choices | None = None,
) -> ModelVersion:
    """Create the next version of `name`, from stored files and a checked config.

    A repeated registration returns the earlier version, with the new metadata merged in. If that
    version failed, it is tried again under its number, since the cause may have passed.
    """
    model = get_or_create_model(name, reach, registration.team)[0]
    version = ModelVersion(
        model=model,
        artifact=artifact,
        trusted=trusted,
        parent=parent,
        created_by=created_by,
        chosen_json=choices.as_json() if choices else "",
        fingerprint=fingerprint(artifact, config, trusted, registration),
    )
    earlier = _earlier(version) if registration.if_changed or registration.idempotency_key else None
    if earlier and earlier.status != ModelVersion.Status.FAILED:
        set_metadata(earlier, registration)
        earlier.unchanged = True
        return earlier
    if earlier:
        for field in ("number", "parent", *FIELDS):
            setattr(version, field, getattr(earlier, field))
        earlier.delete()
    else:
        version.number = VersionCounter.take(name, registration.number)
    version.config = config
    if config.runtime == "pipeline":
        complete_pipeline(version, reach)
    version.save()
    if registration.sample:
        samples.add_sample(version, registration.sample)
    set_metadata(version, registration)
    return version


def fingerprint(
    artifact: Artifact, config: VersionConfig, trusted: bool, registration: Registration
) -> str:
    """Return a digest of what makes two registrations the same one.

    It is of the config as it was sent, which inspection and edits later change. Trust counts,
    since it decides which of the listed packages are installed.
    """
    sent = to_data(config)
    # The order of options means nothing. Inside an option's value it may.
    sent["runtime_options"] = sorted(config.runtime_options.items())
    for key in sent.keys() & {"translator", "batchifier"}:
        sent[key]["options"] = sorted(sent[key].get("options", {}).items())
    example = [registration.sample.digest] if registration.sample else []
    same = registration.idempotency_key or [artifact.digest, sent, trusted, *example]
    return hashlib.sha256(msgspec.json.encode(same)).hexdigest()


def _earlier(version: ModelVersion) -> ModelVersion | None:
    """Return the newest version with the same fingerprint. One that has not failed comes first."""
    same = version.model.versions.filter(fingerprint=version.fingerprint).order_by("-number")
    return same.exclude(status=ModelVersion.Status.FAILED).first() or same.first()


@transaction.atomic
def mark_ready(version: ModelVersion, config: VersionConfig, inspection: InspectionResult) -> bool:
    """Mark a version ready, with the config and inspection result of the worker that loaded it.

    A model's first ready version gets the alias `live`. Return False, and change nothing, if the
    version is no longer pending or has changed pools.
    """
    row = _pending(version)
    # If its pool was edited meanwhile, it is warm in the wrong one.
    if row is None or row.pool != version.pool:
        return False
    edited = row.config
    # The worker may have chosen defaults that suit the model, but an edit made meanwhile wins.
    batching = config.batching if edited.batching == version.config.batching else edited.batching
    row.config = replace(
        config,
        batching=batching,
        pool=edited.pool,
        varying_outputs=edited.varying_outputs,
        log=edited.log,
    )
    row.inspection = inspection
    row.status = ModelVersion.Status.READY
    row.save()
    set_first_live(row)
    return True


@transaction.atomic
def record_retest(version: ModelVersion, inspection: InspectionResult) -> None:
    """Store the result of a new test of a ready version's batching, unless it was deleted."""
    RegisteredModel.lock(version.model_id)
    if row := ModelVersion.objects.filter(pk=version.pk).first():
        row.inspection = inspection
        row.save(update_fields=["findings_json"])


@transaction.atomic
def record_lock(uid: str, lock: Lock) -> None:
    """Store the lock of a ready version that has none. If workers race, the first wins."""
    rows = ModelVersion.objects.filter(uid=uid, status=ModelVersion.Status.READY)
    for model_id in rows.values_list("model_id", flat=True):
        RegisteredModel.lock(model_id)
    if (row := rows.first()) and row.inspection.lock is None:
        row.inspection = replace(row.inspection, lock=lock)
        row.save(update_fields=["findings_json"])


@transaction.atomic
def mark_failed(version: ModelVersion, error: str) -> None:
    """Fail a pending version, and delete its files unless another version has them."""
    row = _pending(version)
    if row is None:
        return
    artifact, row.artifact = row.artifact, None
    row.status = ModelVersion.Status.FAILED
    row.error = samples.withhold_failure(row, storable(error)[:4000])
    row.save()
    if artifact:
        version_files.delete_if_unused(artifact)


def _pending(version: ModelVersion) -> ModelVersion | None:
    """Lock the version's model, and return the current row if it is still pending."""
    RegisteredModel.lock(version.model_id)
    return ModelVersion.objects.filter(pk=version.pk, status=ModelVersion.Status.PENDING).first()
