"""A job's output as a response, for the API and the admin."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import PurePath

from django.core.handlers.asgi import ASGIRequest
from django.http import FileResponse, HttpRequest
from django.utils.text import slugify

from inference.jobs.lifecycle import open_output
from inference.models import Job

_BLOCK_BYTES = 2**18
_MEDIA_TYPES = {
    "jsonl": "application/jsonl",
    "csv": "text/csv; charset=utf-8",
    "parquet": "application/vnd.apache.parquet",
}


def download(request: HttpRequest, job: Job) -> FileResponse:
    file, form = open_output(job), job.options.format
    stem = slugify(PurePath(job.input_name).stem)[:100] or "job"
    response = FileResponse(
        file, content_type=_MEDIA_TYPES[form], as_attachment=True, filename=f"{stem}-results.{form}"
    )

    async def blocks() -> AsyncIterator[bytes]:
        while block := await asyncio.to_thread(file.read, _BLOCK_BYTES):
            yield block

    # Under ASGI, Django would read an ordinary file whole before it sent a byte.
    if isinstance(request, ASGIRequest):
        response.streaming_content = blocks()
    return response
