"""Turns evaluations and data sets into the plain data that the API, the CLI and the admin show."""

from typing import Any, Literal, TypedDict, cast

from inference.jobs.describe import JobError, why_it_waits
from inference.models import Job
from inference.quality.evaluation.report import Report, empty_report
from registry.models import Dataset, Evaluation
from registry.queries.describe import Data, Time


class DatasetData(TypedDict):
    """A data set that is kept with a model. `digest` is its file's SHA-256."""

    model: str
    name: str
    file: str
    digest: str
    size: int
    label: str
    options: Data
    created_by: str
    created_at: Time


class EvaluationData(Report):
    """An evaluation. Until it is done, its counts tell its progress, and it has no metrics.

    `kept` says whether its data set is kept. Its metrics are among the version's as `prefix/name`.
    """

    id: str
    model: str
    version: int
    steps: dict[str, str]
    dataset: str
    file: str
    digest: str
    kept: bool
    label: str
    options: Data
    prefix: str
    status: Literal["running", "done", "failed"]
    done_rows: int
    warning: str | None
    error: JobError | None
    created_by: str
    created_at: Time
    ended_at: Time | None


def describe_dataset(dataset: Dataset) -> DatasetData:
    return {
        "model": dataset.model.name,
        "name": dataset.name,
        "file": dataset.file_name,
        "digest": dataset.digest,
        "size": dataset.artifact.size,
        "label": dataset.label,
        "options": dataset.options,
        "created_by": dataset.created_by,
        "created_at": dataset.created_at.isoformat(),
    }


def describe_evaluation(row: Evaluation) -> EvaluationData:
    """Describe an evaluation in full, for a caller who may see its data."""
    report = cast(Report, {**empty_report(), **row.report})
    is_running = row.status == Evaluation.Status.RUNNING
    job = Job.objects.filter(uid=row.uid).first() if is_running else None
    if job:
        report["rows"], report["failed"], report["notes"] = job.rows or 0, job.errors, job.notes
    return {
        "id": row.uid,
        "model": row.version.model.name,
        "version": row.version.number,
        "steps": row.steps,
        "dataset": row.dataset_name,
        "file": row.file_name,
        "digest": row.digest,
        "kept": bool(row.dataset and row.dataset.kept),
        "label": row.label,
        "options": row.options,
        "prefix": row.prefix,
        "status": cast(Any, str(row.status)),
        "done_rows": job.done_rows if job else report["rows"],
        "warning": why_it_waits(job) if job else None,
        "error": {"code": row.error_code, "message": row.error} if row.error_code else None,
        **report,
        "created_by": row.created_by,
        "created_at": row.created_at.isoformat(),
        "ended_at": row.ended_at.isoformat() if row.ended_at else None,
    }


def without_data(found: EvaluationData) -> EvaluationData:
    """Return the description without what may quote the file's rows."""
    why = "only a user who may change the version sees why, since the reason may quote its data"
    error = found["error"] and JobError(code=found["error"]["code"], message=why)
    shown = found.copy()
    shown.update({"error": error, "failures": [], "unknown_labels": {}, "groups": [], "notes": []})
    return shown
