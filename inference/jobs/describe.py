"""Turns a job into the plain data that the API, the CLI and callbacks show."""

from datetime import datetime, timedelta
from typing import Literal, TypedDict, cast

from django.conf import settings
from django.utils import timezone

from inference.jobs.options import OutputFormat
from inference.models import Job
from registry.queries.describe import Time

JobStatus = Literal["pending", "running", "done", "failed", "cancelled"]

_NO_FEEDER_AFTER = timedelta(seconds=15)
_NO_FEEDER = (
    "no web process has taken it up: none is running, "
    "or each has as many jobs as BATCHLINE_JOBS_AT_ONCE allows"
)


class JobError(TypedDict):
    """The error that failed a whole job, as opposed to one of its rows."""

    code: str
    message: str


class JobData(TypedDict):
    """A job and its progress.

    `errors` counts the rows that failed. `warning` says why an open job is waiting, if it is.
    """

    id: str
    model: str
    version: int
    steps: dict[str, str]
    status: JobStatus
    input: str
    format: OutputFormat
    output_url: str | None
    rows: int | None
    done_rows: int
    errors: int
    error_counts: dict[str, int]
    error: JobError | None
    notes: list[str]
    warning: str | None
    stored_bytes: int | None
    created_at: Time
    started_at: Time | None
    ended_at: Time | None
    expires_at: Time | None


def describe_job(job: Job) -> JobData:
    expires_at = expiry_of(job)
    return {
        "id": job.uid,
        "model": job.model_name,
        "version": job.version_number,
        "steps": job.steps,
        "status": cast(JobStatus, str(job.status)),
        "input": job.input_name,
        "format": job.options.format,
        "output_url": job.options.output_url or None,
        "rows": job.rows,
        "done_rows": job.done_rows,
        "errors": job.errors,
        "error_counts": job.error_counts,
        "error": {"code": job.error_code, "message": job.error} if job.error_code else None,
        "notes": job.notes,
        "warning": why_it_waits(job),
        "stored_bytes": job.stored_bytes,
        "created_at": job.created_at.isoformat(),
        "started_at": job.started_at.isoformat() if job.started_at else None,
        "ended_at": job.ended_at.isoformat() if job.ended_at else None,
        "expires_at": expires_at.isoformat() if expires_at else None,
    }


def why_it_waits(job: Job) -> str | None:
    """Return why an open job makes no progress, or None if no cause is known."""
    if not job.is_open:
        return None
    return (
        _NO_FEEDER if timezone.now() - job.leased_until > _NO_FEEDER_AFTER else job.warning or None
    )


def kept_for() -> timedelta:
    """Return how long a job and its files are kept after it ends."""
    return timedelta(seconds=settings.BATCHLINE_JOB_TTL_SECONDS)


def expiry_of(job: Job) -> datetime | None:
    return job.ended_at + kept_for() if job.ended_at else None
