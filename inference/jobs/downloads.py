"""Streams a job's output as an HTTP response, for the API and the admin."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import PurePath

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.text import slugify

from inference.jobs.lifecycle import open_output
from inference.models import Job

_MEDIA_TYPES = {
    "jsonl": "application/jsonl",
    "csv": "text/csv; charset=utf-8",
    "parquet": "application/vnd.apache.parquet",
}


def download(request: HttpRequest, job: Job) -> StreamingHttpResponse:
    (size, blocks), form = open_output(job), job.options.format
    stem = slugify(PurePath(job.input_name).stem)[:100] or "job"
    headers = {
        "Content-Length": size,
        "Content-Disposition": f'attachment; filename="{stem}-results.{form}"',
    }
    response = StreamingHttpResponse(blocks, _MEDIA_TYPES[form], headers=headers)

    async def in_a_thread() -> AsyncIterator[bytes]:
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block

    # Under ASGI, Django would read an ordinary iterator whole before it sent a byte.
    if isinstance(request, ASGIRequest):
        response.streaming_content = in_a_thread()
    return response
