"""Streams a job's output as an HTTP response, for the API and the admin."""

from pathlib import PurePath

from django.http import HttpRequest, StreamingHttpResponse
from django.utils.text import slugify

from inference.jobs.lifecycle import open_output
from inference.models import Job
from registry.artifacts.downloads import attachment

MEDIA_TYPES = {
    "jsonl": "application/jsonl",
    "csv": "text/csv; charset=utf-8",
    "parquet": "application/vnd.apache.parquet",
}


def download(request: HttpRequest, job: Job) -> StreamingHttpResponse:
    (size, blocks), form = open_output(job), job.options.format
    stem = slugify(PurePath(job.input_name).stem)[:100] or "job"
    return attachment(request, blocks, size, f"{stem}-results.{form}", MEDIA_TYPES[form])
