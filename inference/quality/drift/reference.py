"""Finds, replaces and removes a version's reference, for the admin, the API and the CLI alike.

A file is run as an evaluation without a label, which deletes it afterwards.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, TypedDict, cast

import msgspec
import pyarrow as pa
from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.errors import BadRequest, BatchlineError, Conflict
from inference.jobs import files
from inference.jobs.describe import why_it_waits
from inference.jobs.parts import tables_of
from inference.jobs.readers import read_rows
from inference.jobs.readers.rows import Chunk, Reading
from inference.jobs.results import ERROR_CODE, nested
from inference.models import Job, Reference
from inference.models.drift import DRIFT_FORMAT
from inference.quality.drift import profiles, watch
from inference.quality.drift.profiles import Profiles, ReferenceProfiles
from inference.quality.evaluation.lifecycle import delete_evaluation, evaluate_file
from registry.models import Evaluation, ModelVersion, RegisteredModel
from registry.queries.describe import Time
from registry.versions.samples import find_sample

# The options of a job that also say how to read a reference's file.
_OPTIONS = ("sheet", "encoding", "decimal", "date_order", "columns")

UploadStatus = Literal["running", "done", "failed"]


class ReferenceUpload(TypedDict):
    """A file that was sent to become the reference. `warning` says why it waits, if it does."""

    id: str
    name: str
    status: UploadStatus
    done_rows: int
    notes: list[str]
    warning: str | None
    error: str | None


class ReferenceData(TypedDict):
    """What a version is compared with. `source` is null if it has nothing.

    `inputs` and `outputs` name those that have a profile. `upload` is the last file sent.
    """

    model: str
    version: int
    source: Literal["example", "file"] | None
    name: str
    rows: int
    failed_rows: int
    created_at: Time | None
    inputs: list[str]
    outputs: list[str]
    ignored: list[str]
    upload: ReferenceUpload | None


def find_reference(version: ModelVersion) -> ReferenceProfiles | None:
    """Return the profiles of the version's file, or else of its example, if it has either."""
    return _find(version)[0]


def describe_reference(version: ModelVersion) -> ReferenceData:
    # In this order, so that an upload that is done comes with its own statistics.
    latest = _uploads(version).order_by("pk").last()
    found, file, rows = _find(version)
    return {
        "model": version.model.name,
        "version": version.number,
        "source": "file" if file else "example" if found else None,
        "name": file.name if file else "",
        "rows": rows,
        "failed_rows": file.failed_rows if file else 0,
        "created_at": (file or version).created_at.isoformat() if found else None,
        "inputs": [*found.inputs] if found else [],
        "outputs": [*found.outputs] if found else [],
        "ignored": watch.find_watch(version).ignored,
        "upload": _describe_upload(latest, file) if latest else None,
    }


def set_reference(
    version: ModelVersion,
    sent: Sequence[tuple[str, IO[bytes]]],
    given: Mapping[str, Any],
    created_by: str,
) -> None:
    """Start to make a file the version's reference, and stop any earlier upload.

    The present reference stays until every row has run.
    """
    _check_ready(version)
    options = {name: given.get(name) for name in _OPTIONS}
    upload = evaluate_file(version.snapshot(), sent, options, created_by)
    for earlier in _uploads(version).filter(pk__lt=upload.pk):
        delete_evaluation(earlier)


@transaction.atomic
def remove_reference(version: ModelVersion) -> None:
    """Delete the profiles of the version's file, so that its example counts again."""
    RegisteredModel.lock(version.model_id)
    for upload in _uploads(version):
        delete_evaluation(upload)
    Reference.objects.filter(version=version).delete()
    watch.start_again(version)


def keep_profiles(evaluation: Evaluation, job: Job, path: Path, **_: object) -> None:
    """Profile an upload's rows and their results, in the feeder that has run them."""
    if evaluation.label:
        return
    version = evaluation.version
    signature = version.snapshot().signature
    rows = job.rows or 0
    outputs, failed = _profile_outputs(signature, tables_of(job, job.passes), rows)
    limits = settings.BATCHLINE_LIMITS, settings.BATCHLINE_MAX_UNPACKED_BYTES
    chunks = read_rows(path, Reading(signature, job.options, *limits, files.scratch())).chunks
    specs = [spec for spec in signature.inputs if not spec.ignored]
    found = ReferenceProfiles(profiles.of_tables(_inputs(specs, chunks), rows, specs), outputs)
    if not (found.inputs or found.outputs):
        raise BadRequest("the version has too many columns to keep a profile of each")
    fields = {"name": evaluation.file_name, "rows": rows, "failed_rows": failed, "notes": job.notes}
    fields |= {"format": DRIFT_FORMAT, "data": zlib.compress(msgspec.json.encode(found))}
    with transaction.atomic():
        RegisteredModel.lock(version.model_id)
        if _uploads(version).filter(pk=evaluation.pk).exists():
            Reference.objects.update_or_create(version=version, defaults=fields)
            watch.start_again(version)


def _inputs(specs: Sequence[TensorSpec], chunks: Iterable[Chunk]) -> Iterator[pa.Table]:
    """Yield the valid rows, as the model gets them and the log would hold them."""
    for block in (block for chunk in chunks for block in chunk.items.blocks):
        tensors = block.tensors
        given = {s.name: nested(tensors[s.name], s.datatype) for s in specs if s.name in tensors}
        yield pa.table({spec.name: pa.nulls(len(block)) for spec in specs} | given)


def _profile_outputs(
    signature: Signature, results: Iterable[pa.Table], rows: int
) -> tuple[Profiles, int]:
    """Return the outputs' profiles, and how many rows failed. Raise BadRequest if most did."""
    failed, first = 0, ""

    def answered() -> Iterator[pa.Table]:
        nonlocal failed, first
        for table in results:
            bad = table.filter(table[ERROR_CODE].is_valid())
            failed += len(bad)
            first = first or (f"row {bad['row'][0]}: {bad['error'][0]}" if len(bad) else "")
            good, has = table.filter(table[ERROR_CODE].is_null()), table.column_names
            names = [spec.name for spec in signature.outputs]
            yield pa.table({n: good[f"output.{n}" if f"output.{n}" in has else n] for n in names})

    outputs = profiles.of_tables(answered(), rows, profiles.compared_outputs(signature))
    # What is left of such a file would be no fair picture of it.
    if failed * 2 > rows:
        raise BadRequest(f"{failed:,} of its {rows:,} rows failed; {first}")
    return outputs, failed


def _uploads(version: ModelVersion) -> QuerySet[Evaluation]:
    return Evaluation.objects.filter(version=version, prefix="")


def _check_ready(version: ModelVersion) -> None:
    if version.status != ModelVersion.Status.READY:
        raise Conflict(f"{version} is {version.status}; only a ready version has reference data")


def _find(version: ModelVersion) -> tuple[ReferenceProfiles | None, Reference | None, int]:
    _check_ready(version)
    if file := Reference.objects.filter(version=version).first():
        if file.format > DRIFT_FORMAT:
            raise BatchlineError("a later release stored its reference; upgrade this one")
        found = msgspec.json.decode(zlib.decompress(file.data), type=ReferenceProfiles)
        return found, file, file.rows
    sample = find_sample(version.uid)
    if sample and (inputs := profiles.of_sample(sample, version.snapshot().signature.inputs)):
        return ReferenceProfiles(inputs), None, sample.row_count
    return None, None, 0


def _describe_upload(upload: Evaluation, file: Reference | None) -> ReferenceUpload:
    job = Job.objects.filter(uid=upload.uid).first()
    kept = file if upload.status == Evaluation.Status.DONE else None
    return {
        "id": upload.uid,
        "name": upload.file_name,
        "status": cast(UploadStatus, str(upload.status)),
        "done_rows": kept.rows if kept else job.done_rows if job else 0,
        "notes": kept.notes if kept else job.notes if job else [],
        "warning": why_it_waits(job) if job else None,
        "error": upload.error or None,
    }
