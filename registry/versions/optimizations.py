"""Requests, ends and finds optimizations, and registers the version that one has made.

The admin, the management API, the CLI and the workers all go through this module.
"""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone
from msgspec.structs import replace

from batchline.client.example.files import READING_OPTIONS
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import BadRequest, Conflict, NotFound
from batchline.core.metadata import Registration
from batchline.core.optimization import OptimizationReport
from batchline.core.samples.sample import TrainingSample
from registry.artifacts import version_files
from registry.artifacts.storage import bucket_errors, open_stored
from registry.changes import announce_change
from registry.models import Artifact, ModelVersion, Optimization, RegisteredModel
from registry.models.fields import storable
from registry.versions import publish, uploads
from registry.versions.checks import check_version
from registry.versions.choices import Choices, choices_of, starting_config
from registry.versions.tags import set_tags

MAX_ATTEMPTS = 3
_DATA = "data"
_TAG = "optimized"
_MAX_OPTION = 256

Status = Optimization.Status


def request_optimization(
    version: ModelVersion,
    data: Path | None = None,
    name: str = "",
    options: Mapping[str, Any] = {},
    *,
    allow_loss: bool,
    may_trust_code: bool,
    created_by: str,
) -> Optimization:
    """Ask the workers of a ready version's pool to optimize it. No row of `data` is read here.

    `name` is the file's own, which tells its format, and `options` say how to read it.
    """
    _check_free(version)
    reading = {key: storable(options[key]) for key in READING_OPTIONS if options.get(key)}
    for key, value in reading.items():
        if data is None or len(value) > _MAX_OPTION:
            problem = f"longer than {_MAX_OPTION} characters" if data else "it needs data to read"
            raise BadRequest(problem, key)
    row = Optimization(
        model=version.model,
        original=version,
        original_number=version.number,
        allow_loss=allow_loss,
        may_trust_code=may_trust_code,
        created_by=storable(created_by)[:200],
    )
    if data:
        row.reading = reading | {"name": storable(name or data.name)[-255:]}
        with tempfile.TemporaryDirectory(dir=uploads.scratch()) as folder:
            Path(folder, _DATA).symlink_to(data.resolve())
            row.data = version_files.store_folder(Path(folder))
    try:
        with transaction.atomic():
            RegisteredModel.lock(version.model_id)
            _check_free(version)
            row.save()
            announce_change()
    except BaseException:
        if row.data:
            version_files.delete_if_unused(row.data)
        raise
    return row


def request_from_upload(
    version: ModelVersion, file: "uploads.Upload | None", given: Mapping[str, Any], **asker: Any
) -> Optimization:
    """Request an optimization with the fields of a form, and the file that it may have."""
    with uploads.as_file(file) if file else nullcontext() as path:
        name = (file.name or "") if file else ""
        return request_optimization(
            version, path, name, given, allow_loss=given["allow_loss"], **asker
        )


def _check_free(version: ModelVersion) -> None:
    status = ModelVersion.objects.filter(pk=version.pk).values_list("status", flat=True).first()
    if status != ModelVersion.Status.READY:
        raise Conflict(f"{version} is {status or 'deleted'}; only a ready version can be optimized")
    if other := version.optimizations.filter(status__in=Optimization.OPEN).first():
        raise Conflict(f"{other} is under way; wait for it, or cancel it on the version's page")


def find_optimization(model: RegisteredModel, number: int) -> Optimization:
    row = model.optimizations.select_related("original", "version").filter(pk=number).first()
    if row is None:
        raise NotFound(f"{model} has no optimization {number}")
    return row


def waiting_for(pool: str) -> QuerySet[Optimization]:
    """Return the pool's optimizations that no worker has, the oldest first."""
    rows = Optimization.objects.filter(
        status__in=Optimization.OPEN, original__pool=pool, leased_until__lte=timezone.now()
    )
    return rows.select_related("model").order_by("pk")


def begin_attempt(row: Optimization) -> int | None:
    """Count a new attempt and return its number, or return None if there is to be none."""
    same = Optimization.objects.filter(pk=row.pk, attempts=row.attempts)
    if row.attempts >= MAX_ATTEMPTS:
        end(same, Status.FAILED, f"its worker stopped or died {MAX_ATTEMPTS} times while it ran")
        return None
    begun = same.filter(status__in=Optimization.OPEN).update(
        status=Status.RUNNING, attempts=F("attempts") + 1, progress="starting"
    )
    return row.attempts + 1 if begun else None


def attempt_of(pk: int, attempt: int) -> QuerySet[Optimization]:
    """Return a query that finds an optimization only while this attempt of it should go on."""
    return Optimization.objects.filter(pk=pk, attempts=attempt, status=Status.RUNNING)


def copy_data(row: Optimization, target: Path) -> None:
    """Write the data that came with an optimization to a file."""
    if row.data is None:
        raise NotFound("it waited so long that its data was deleted; ask again")
    stored = f"{row.data.uid}/{_DATA}"
    with bucket_errors(), closing(open_stored(stored)) as source, target.open("wb") as copy:
        shutil.copyfileobj(source, copy)


def cancel(row: Optimization) -> None:
    """Stop an optimization. One that has ended stays as it is."""
    end(Optimization.objects.filter(pk=row.pk), Status.CANCELLED)
    row.refresh_from_db()


@transaction.atomic
def end(
    rows: QuerySet[Optimization],
    status: Optimization.Status,
    error: str = "",
    report: OptimizationReport | None = None,
) -> None:
    """End those of the rows that are open, and delete their data."""
    for row in rows.filter(status__in=Optimization.OPEN).select_for_update():
        data, row.data, row.reading = row.data, None, {}
        row.status, row.error, row.progress = status, storable(error)[:4000], ""
        row.report_json = msgspec.json.encode(report).decode() if report else ""
        row.finished_at = timezone.now()
        row.save()
        if data:
            version_files.delete_if_unused(data)


def register_result(
    attempt: QuerySet[Optimization],
    folder: Path,
    config: VersionConfig,
    sample: TrainingSample | None,
    report: OptimizationReport,
    exact: bool,
) -> None:
    """Register a candidate as the next version, and end the optimization, unless it has ended."""
    if (row := attempt.first()) is None:
        return
    source = f"optimized from {row.model}@{row.original_number} as {report.chosen}"
    artifact = version_files.store_folder(folder, source)
    registration = Registration(sample=sample, if_changed=True)
    try:
        with transaction.atomic():
            RegisteredModel.lock(row.model_id)
            if row := attempt.select_for_update().first():
                made = _add_version(row, artifact, config, registration)
                # It has the original's loss, and any that an earlier check of its files found.
                known = [each.tags.get(_TAG) for each in (row.original, made) if each]
                set_tags(made, {_TAG: "exact" if exact and "lossy" not in known else "lossy"})
                attempt.update(version=made)
                end(attempt, Status.DONE, report=report)
    finally:
        version_files.delete_if_unused(artifact)


def is_trusted(row: Optimization) -> bool:
    """Return whether the new version is trusted: if the original is, and who asked may say so."""
    return bool(row.original and row.original.trusted and row.may_trust_code)


def _add_version(
    row: Optimization, artifact: Artifact, config: VersionConfig, registration: Registration
) -> ModelVersion:
    original, trusted = row.original, is_trusted(row)
    assert original
    config = check_version(replace(config, pool=original.pool), artifact.paths, trusted)
    # The next upload is of files like the original's, so it starts from what was chosen for those.
    chosen, runtime = choices_of(original), starting_config(original).runtime
    settings = chosen.settings | ({"runtime": runtime} if runtime else {})
    return publish.add_version(
        row.model.name,
        artifact,
        config,
        trusted,
        row.created_by,
        parent=str(original),
        registration=replace(registration, params=original.params),
        choices=Choices(settings, had_example=chosen.had_example),
    )
