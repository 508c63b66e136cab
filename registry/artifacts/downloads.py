"""Streams stored files to those who download them."""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import closing
from typing import IO

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.http import content_disposition_header

from batchline.core.errors import Conflict, NotFound
from registry.artifacts.storage import bucket_errors, open_stored
from registry.models import ModelVersion

_BLOCK_BYTES = 2**20


def open_file(version: ModelVersion, path: str) -> Generator[bytes, None, None]:
    """Open one of a version's files, and return its bytes in blocks.

    Only a path that the version lists is opened. Whoever reads the blocks checks their digest.
    """
    artifact = version.artifact
    if artifact is None or path not in artifact.paths:
        raise NotFound(f"{version} has no file {path[:200]!r}")
    try:
        with bucket_errors():
            stream = open_stored(f"{artifact.uid}/{path}")
    except FileNotFoundError:
        raise Conflict("missing from the artifact store", path) from None
    return _blocks(stream)


def file_response(request: HttpRequest, version: ModelVersion, path: str) -> StreamingHttpResponse:
    """Reply with one of a version's files, as a download that no browser displays."""
    # No length is promised, so that a file that was damaged in the store still arrives, and is
    # then named by its digest.
    blocks = open_file(version, path)
    return attachment(request, blocks, None, path.rpartition("/")[2], "application/octet-stream")


def attachment(
    request: HttpRequest, blocks: Iterator[bytes], size: int | None, name: str, media_type: str
) -> StreamingHttpResponse:
    """Reply with a file to be saved as `name`, holding one block at a time."""
    headers = {"Content-Disposition": content_disposition_header(True, name)}
    length = {} if size is None else {"Content-Length": size}
    response = StreamingHttpResponse(blocks, media_type, headers=headers | length)

    async def in_a_thread() -> AsyncIterator[bytes]:
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block

    # Under ASGI, Django would read an ordinary iterator whole before it sent a byte.
    if isinstance(request, ASGIRequest):
        response.streaming_content = in_a_thread()
    return response


def _blocks(stream: IO[bytes]) -> Generator[bytes, None, None]:
    with bucket_errors(), closing(stream):
        while block := stream.read(_BLOCK_BYTES):
            yield block
