"""Creates, ends, retries and deletes jobs, for the admin, the API and the CLI alike."""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
from django.conf import settings
from django.db import IntegrityError, transaction
from django.db.models import F, QuerySet
from django.utils import timezone
from msgspec.structs import replace

from batchline.codecs.files.folders import is_hidden, pack
from batchline.core.data.checks import check_output_names, check_parameters
from batchline.core.data.transcription import AUDIO_SUFFIXES
from batchline.core.errors import (
    BadRequest,
    BatchlineError,
    Cancelled,
    Conflict,
    InvalidInput,
    NotFound,
    RateLimited,
    TooLarge,
    Unavailable,
)
from batchline.core.names import Ref, parse_ref
from batchline.core.versions import Version
from batchline.reserve import release_reserve
from inference.jobs import buckets, files
from inference.jobs.describe import describe_job, kept_for
from inference.jobs.options import JobOptions, format_of
from inference.models import Job
from inference.usage.job_storage import check_room, measure_uncounted
from registry import deliveries
from registry.artifacts.ownership import check_owner, may_delete
from registry.models import Evaluation, RegisteredModel
from registry.models.fields import storable
from registry.versions.pipelines import current_plan, plan_of
from registry.versions.resolve import find_model, resolve

MAX_OPEN_JOBS = 100
_IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_MEDIA_SUFFIXES = _IMAGE_SUFFIXES + AUDIO_SUFFIXES


class Maker(NamedTuple):
    """The user or key that creates a job, and the Idempotency-Key that came with the request."""

    name: str
    # The prefix of its key, if it came with one.
    key: str = ""
    idempotency_key: str = ""


def create_job(
    ref: str,
    sent: Sequence[tuple[str, IO[bytes]]],
    options: JobOptions,
    maker: Maker,
    callback_url: str = "",
    as_stored: bool = False,
) -> Job:
    """Create a pending job on the version that `ref` names now.

    `sent` holds each file with its name, unless the options have an `input_url`. No row is read
    here, so that a web process never parses a job's file. A repeated Idempotency-Key returns the
    earlier job.
    """
    version = resolve(parse_ref(ref))
    _check_options(version, options)
    if callback_url:
        deliveries.check_callback_url(callback_url)
    buckets.check_addresses(options)
    if not (sent or options.input_url):
        raise BadRequest("send the file whose rows are to be run", "file")
    if sent and options.input_url:
        raise BadRequest("give a file or an address, not both", "input_url")
    check_size(sum(file.seek(0, os.SEEK_END) for _, file in sent))
    with as_one(sent, options, as_stored) as (name, file, options):
        size = file.seek(0, os.SEEK_END) if file else 0
        job = Job(
            owner=maker.key,
            created_by=storable(maker.name)[:200],
            model_name=version.model,
            version_number=version.number,
            steps=plan_of(version).steps if version.inspection.graph else {},
            input_name=storable(name)[-255:],
            input=files.INPUT if file else "",
            options_json=msgspec.json.encode(options).decode(),
            callback_url=callback_url,
            stored_bytes=size,
        )
        if maker.idempotency_key:
            job.idempotency = hashlib.sha256(maker.idempotency_key.encode()).hexdigest()
            job.digest = _digest(file, ref, job.options_json, callback_url)
            if earlier := _earlier(job):
                return earlier
        _check_open_jobs(job)
        # A job whose input is in a bucket needs some room too.
        check_room(job, size or 1)
        check_owner()
        try:
            if file:
                files.save(job.uid, job.input, file)
            with transaction.atomic():
                # Another upload may have taken the room meanwhile.
                check_room(job, size)
                _lock_versions(job)
                job.leased_until = timezone.now()
                job.save()
        except BaseException as error:
            with suppress(Unavailable):
                files.delete(job.uid)
            if isinstance(error, IntegrityError | Conflict) and (earlier := _earlier(job)):
                return earlier
            raise
    return job


def create_job_again(
    earlier: Job, ref: str, options: JobOptions, maker: Maker, callback_url: str = ""
) -> Job:
    """Create a job as `create_job` does, on a copy of an earlier job's input."""
    if not earlier.has_input:
        raise Conflict(f"the {earlier} has no stored input; send the file again")
    options = replace(options, input_format=options.input_format or earlier.options.input_format)
    with (
        tempfile.TemporaryDirectory(dir=files.scratch()) as folder,
        files.local_copy(earlier.uid, earlier.input, Path(folder)).open("rb") as file,
    ):
        return create_job(
            ref, [(earlier.input_name, file)], options, maker, callback_url, as_stored=True
        )


def create_evaluation_job(version: Version, evaluation: Evaluation, options: JobOptions) -> Job:
    """Create the job that runs an evaluation's data set, in the caller's transaction."""
    _check_options(version, options)
    job = Job(
        uid=evaluation.uid,
        owner=Job.EVALUATIONS,
        created_by=evaluation.created_by,
        model_name=version.model,
        version_number=version.number,
        steps=plan_of(version).steps if version.inspection.graph else {},
        input_name=evaluation.file_name,
        input="",
        stored_bytes=0,
        options_json=msgspec.json.encode(options).decode(),
    )
    _check_open_jobs(job)
    _lock_versions(job)
    job.save()
    return job


def check_size(size: int) -> None:
    limit = settings.BATCHLINE_MAX_JOB_BYTES
    if size > limit:
        raise TooLarge(f"the upload is larger than {limit} bytes (BATCHLINE_MAX_JOB_BYTES)")


def end(jobs: QuerySet[Job], status: Job.Status, **fields: Any) -> bool:
    """End the job that the query finds, and queue its callback. Return False if none is open."""
    with transaction.atomic():
        job = jobs.filter(status__in=Job.OPEN).select_for_update().first()
        if job is None:
            return False
        fields |= {"status": status, "ended_at": timezone.now(), "lease_owner": "", "warning": ""}
        Job.objects.filter(pk=job.pk).update(**fields)
        if job.is_evaluation and status != Job.Status.DONE:
            Evaluation.objects.filter(uid=job.uid).update(
                status=Evaluation.Status.FAILED,
                error_code=fields.get("error_code", Cancelled.code),
                error=fields.get("error", "it was cancelled"),
                ended_at=fields["ended_at"],
            )
        if job.callback_url:
            job.refresh_from_db()
            deliveries.send(job.callback_url, f"job.{status}", describe_job(job), f"job {job.uid}")
    return True


def fail(jobs: QuerySet[Job], error: BatchlineError) -> None:
    end(jobs, Job.Status.FAILED, error_code=error.code, error=storable(str(error)))


def cancel(job: Job) -> None:
    """Cancel a job. Its saved results are kept, so that `retry` can resume from them."""
    ended = end(Job.objects.filter(pk=job.pk), Job.Status.CANCELLED)
    _refresh(job, Job.objects.all())
    if not ended and job.status != Job.Status.CANCELLED:
        raise Conflict(f"the job has ended: it is {job.status}")


@transaction.atomic
def retry(job: Job) -> None:
    """Run a done job's failed rows again, or resume a job that failed or was cancelled."""
    _refresh(job, Job.objects.select_for_update())
    if not job.can_retry:
        raise Conflict("the job has not ended" if job.is_open else "no row of the job failed")
    _check_open_jobs(job)
    _lock_versions(job)
    again = {"passes": F("passes") + 1, "done_rows": 0, "error_counts": {}}
    Job.objects.filter(pk=job.pk).update(
        status=Job.Status.PENDING,
        leased_until=timezone.now(),
        ended_at=None,
        crashes=0,
        error_code="",
        error="",
        **again if job.status == Job.Status.DONE else {},
    )
    job.refresh_from_db()


def delete(job: Job) -> None:
    """Delete a job and its files. An open job is cancelled first."""
    release_reserve(settings.BATCHLINE_HOME)
    end(Job.objects.filter(pk=job.pk), Job.Status.CANCELLED)
    Job.objects.filter(pk=job.pk).delete()
    transaction.on_commit(lambda: _delete_files(job))


def open_output(job: Job) -> tuple[int, Iterator[bytes]]:
    """Return the output's size, and its content a block at a time."""
    if not job.has_output:
        raise Conflict(f"the job has no output: it is {job.status}")
    return files.size(job.uid, job.output), files.blocks(job.uid, job.output)


def prune() -> None:
    """Delete the jobs that have expired, and the files that killed processes left."""
    now = timezone.now()
    expired = Job.objects.filter(ended_at__lt=now - kept_for())
    for job in expired:
        release_reserve(settings.BATCHLINE_HOME)
        # It may have been retried meanwhile.
        if expired.filter(pk=job.pk).delete()[0]:
            _delete_files(job)
    known = set(Job.objects.values_list("uid", flat=True))
    feeders = set(Job.objects.filter(status__in=Job.OPEN).values_list("lease_owner", flat=True))
    with suppress(Unavailable, Conflict):
        measure_uncounted()
        files.delete_leftovers(known, feeders, before=now - timedelta(days=1))


def _check_options(version: Version, options: JobOptions) -> None:
    check_output_names(version.signature, options.outputs)
    try:
        check_parameters(version.signature, options.parameters)
    except InvalidInput as error:
        raise BadRequest(error.message, error.path) from None


def _refresh(job: Job, jobs: QuerySet[Job]) -> None:
    try:
        job.refresh_from_db(from_queryset=jobs)
    except Job.DoesNotExist:
        raise NotFound("no such job: it has just been deleted") from None


def _delete_files(job: Job) -> None:
    # If the store cannot be reached, a later `prune` deletes the files.
    with suppress(Unavailable):
        if may_delete():
            files.delete(job.uid)


@contextmanager
def as_one(
    sent: Sequence[tuple[str, IO[bytes]]], options: JobOptions, as_stored: bool = False
) -> Iterator[tuple[str, IO[bytes] | None, JobOptions]]:
    """Provide the one file to store, with its name and with options that give its format.

    Several files, or one image or recording, are packed into an archive, unless they are
    `as_stored` by a job.
    """
    if not sent:
        yield options.input_url, None, options
        return
    name, file = sent[0]
    # A lone part that has a folder may get columns from that folder's name.
    is_packed = name.lower().endswith(_MEDIA_SUFFIXES) or ("=" in name and "/" in name)
    if len(sent) == 1 and (as_stored or not is_packed):
        yield name, file, replace(options, input_format=options.input_format or format_of(name))
        return
    shown = [pair for pair in sent if not is_hidden(pair[0])]
    # A form gives no file's folder, and a result's id is its file's name.
    for repeated, count in Counter(each for each, _ in shown).items():
        if count > 1:
            message = f"{count} files are named {repeated[:200]!r}; a zip would keep their folders"
            raise BadRequest(message, "file")
    with tempfile.TemporaryFile(dir=files.scratch()) as archive:
        for _, each in shown:
            each.seek(0)
        pack(sorted(shown, key=lambda pair: pair[0]), archive)
        label = f"{len(sent)} files" if sent[1:] else name
        stated = options.input_format in ("images", "recordings", "parquet")
        yield label, archive, options if stated else replace(options, input_format="folder")


def _digest(file: IO[bytes] | None, *texts: str) -> str:
    digest = hashlib.sha256(msgspec.json.encode(texts))
    if file:
        file.seek(0)
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _earlier(job: Job) -> Job | None:
    same = Job.objects.filter(owner=job.owner, idempotency=job.idempotency).exclude(idempotency="")
    earlier = same.first()
    if earlier and earlier.digest != job.digest:
        raise Conflict("this Idempotency-Key was used with another job")
    return earlier


def _check_open_jobs(job: Job) -> None:
    if Job.objects.filter(owner=job.owner, status__in=Job.OPEN).count() >= MAX_OPEN_JOBS:
        what = "evaluations" if job.is_evaluation else "of your jobs"
        message = f"{MAX_OPEN_JOBS} {what} have yet to end; wait for one, or cancel it"
        raise RateLimited(message, retry_after=30)


def _lock_versions(job: Job) -> None:
    """Lock the job's models, so that no version is deleted meanwhile. Raise if one is gone."""
    names = {parse_ref(ref).model for ref in (job.ref, *job.steps.values())}
    RegisteredModel.lock_each(map(find_model, sorted(names)))
    if job.steps:
        current_plan(job.model_name, job.version_number, tuple(job.steps.items()))
    else:
        resolve(Ref(job.model_name, job.version_number))
