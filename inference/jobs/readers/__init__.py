"""Reads a job's file a chunk at a time, as items checked against the version's signature."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from batchline.codecs.files.unpacking import UNPACKING_ERRORS
from batchline.core.errors import BadRequest
from inference.jobs.readers import delimited, images, jsonl, npz, parquet
from inference.jobs.readers.rows import Chunk, Reading, Rows

_READERS = {
    "jsonl": jsonl.read,
    "csv": delimited.read,
    "parquet": parquet.read,
    "npz": npz.read,
    "images": images.read,
}
# What the libraries raise for a file that is damaged, or is not what its name says.
_DAMAGED = (pa.ArrowException, csv.Error, *UNPACKING_ERRORS)


def read_rows(path: Path, reading: Reading) -> Rows:
    """Count a file's rows and match its columns to the inputs; the chunks are read lazily.

    A bad row becomes that row's error. A fault of the whole file raises BadRequest.
    """
    kind = reading.options.input_format
    assert kind
    with _explaining(kind):
        rows = _READERS[kind](path, reading)
    if not rows.count:
        raise BadRequest("the file has no rows")

    def chunks() -> Iterator[Chunk]:
        with _explaining(kind):
            yield from rows.chunks

    return Rows(rows.count, rows.notes, chunks())


@contextmanager
def _explaining(kind: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        cause = " ".join(str(error).split())[:300]
        if isinstance(error, UnicodeError) or "invalid UTF8" in cause:
            raise BadRequest(f"the file is not UTF-8 text; save it as UTF-8 ({cause})") from error
        what = "a zip or tar archive" if kind == "images" else kind
        raise BadRequest(f"cannot read the file as {what}: {cause}") from error
