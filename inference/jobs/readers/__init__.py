"""Reads a job's file a chunk at a time, as items checked against the version's signature."""

import csv
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from batchline.codecs.files.unpacking import UNPACKING_ERRORS
from batchline.core.errors import BadRequest
from batchline.core.system.disk import DISK_FULL, DiskFull, is_disk_full
from inference.jobs.readers import delimited, jsonl, media, npz, parquet, plain, workbooks
from inference.jobs.readers.parquet_parts import holds_parts
from inference.jobs.readers.rows import Chunk, Reading, Rows

_READERS = {
    "jsonl": jsonl.read,
    "csv": delimited.read,
    "excel": workbooks.read,
    "parquet": parquet.read,
    "npz": npz.read,
    "images": media.read,
    "recordings": media.read,
}
# What the libraries raise for a file that is damaged, or is not what its name says.
_DAMAGED = (pa.ArrowException, csv.Error, *UNPACKING_ERRORS)
_ARCHIVE = "a zip or tar archive"
_DESCRIBED = {
    "images": _ARCHIVE,
    "recordings": _ARCHIVE,
    "folder": _ARCHIVE,
    "excel": "an Excel workbook",
}


def read_rows(path: Path, reading: Reading) -> Rows:
    """Count a file's rows and match its columns to the inputs; the chunks are read lazily.

    A bad row becomes that row's error. A fault of the whole file raises BadRequest.
    """
    with ExitStack() as stack:
        kind, path, reading = stack.enter_context(opened(path, reading))
        rows = _READERS[kind](path, reading)
        if not rows.count:
            raise BadRequest("the file has no rows")
        held = stack.pop_all()

    def chunks() -> Iterator[Chunk]:
        with held:
            yield from rows.chunks

    return replace(rows, chunks=chunks())


@contextmanager
def opened(path: Path, reading: Reading) -> Iterator[tuple[str, Path, Reading]]:
    """Provide the reader's name, the file as that reader takes it, and a folder for its copies.

    Within it, what a library raises for a bad file becomes BadRequest.
    """
    kind: str | None = reading.options.input_format
    assert kind
    with tempfile.TemporaryDirectory(dir=reading.scratch) as scratch:
        reading = replace(reading, scratch=Path(scratch))
        try:
            if kind == "folder":
                kind = "parquet" if holds_parts(path, reading) else "images"
            elif kind in ("jsonl", "csv"):
                path = plain.in_utf8(plain.unzipped(path, reading), reading)
            elif kind in ("excel", "npz"):
                path = plain.unzipped(path, reading)
            yield kind, path, reading
        except _DAMAGED as error:
            if isinstance(error, OSError) and is_disk_full(error):
                raise DiskFull(DISK_FULL) from error
            if kind == "csv" and isinstance(error, UnicodeError):
                raise plain.not_utf8(path) from error
            cause, what = " ".join(str(error).split())[:300], _DESCRIBED.get(kind, kind)
            raise BadRequest(f"cannot read the file as {what}: {cause}") from error
