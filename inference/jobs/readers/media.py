"""Reads a zip or tar archive in which each file, such as an image or a recording, is a row.

Nothing is unpacked to disk.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import pyarrow as pa

from batchline.codecs.files.unpacking import UNPACKING_ERRORS
from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.checks import check_rows
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import TEXTS, object_array
from batchline.core.errors import BadRequest, InvalidInput
from inference.jobs.readers.archives import BESIDE_DATA, ArchivedFile, files_in
from inference.jobs.readers.rows import Chunk, Reading, Rows, in_chunks

# In an evaluation, the column that holds the name of each file's folder.
FOLDER = "folder"
# By an input's name: what its files are called, and the suffixes of others that lie beside them.
_KINDS = {
    "image": ("images", BESIDE_DATA),
    "audio": (
        "recordings",
        (*BESIDE_DATA, ".cue", ".jpeg", ".jpg", ".m3u", ".m3u8", ".png", ".srt", ".tsv", ".vtt"),
    ),
}


def read(path: Path, reading: Reading) -> Rows:
    spec = main_input(reading.signature)
    if spec is None or spec.datatype not in TEXTS or spec.shape not in ((), (1,)):
        takes = ", ".join(f"{each.name} ({each})" for each in reading.signature.inputs[:20])
        raise BadRequest(
            "a folder or an archive needs a version that takes one file an item, as one with an "
            "image translator or a speech model does, unless it holds Parquet parts; "
            f"this one takes {takes}"
        )
    if reading.label and {*reading.kept_by_name} != {FOLDER}:
        raise BadRequest(
            f"a folder's only column is `{FOLDER}`, the name of the folder that holds each file"
        )
    if (reading.kept_by_name and not reading.label) or reading.options.columns:
        raise BadRequest("a folder has no columns; each result's id is its file's path")
    # Any other file is a row, even if it then fails.
    what, others = _KINDS.get(spec.name, ("", ()))
    limit = reading.max_unpacked_bytes
    count = skipped = 0
    for file in files_in(path, limit):
        skipped += file.name.lower().endswith(others)
        count += 1
    rows = (file for file in files_in(path, limit) if not file.name.lower().endswith(others))
    notes = [f"files that are left out, since they are not {what}: {skipped}"] if skipped else []
    return Rows(count - skipped, notes, _chunks(rows, spec, reading))


def _content(file: ArchivedFile) -> bytes:
    try:
        with file.open() as opened:
            # Without a size, zipfile would inflate everything first and trim it afterwards.
            return opened.read(file.size)
    except UNPACKING_ERRORS as error:
        raise InvalidInput(f"cannot unpack this file: {str(error)[-200:]}") from None


def _chunks(files: Iterator[ArchivedFile], spec: TensorSpec, reading: Reading) -> Iterator[Chunk]:
    def row(file: ArchivedFile) -> tuple[ArchivedFile, dict[str, object] | InvalidInput]:
        limit = reading.limits.max_body_bytes
        try:
            if file.size > limit:
                raise InvalidInput(f"larger than {limit} bytes (BATCHLINE_MAX_BODY_BYTES)")
            return file, {spec.name: object_array([_content(file)], spec.shape)}
        except InvalidInput as error:
            return file, InvalidInput(error.message, spec.name)

    for chunk in in_chunks(map(row, files), lambda pair: pair[0].size):
        parameters = [reading.options.parameters] * len(chunk)
        items = check_rows(reading.signature, [row for _, row in chunk], parameters)
        names = [file.name for file, _ in chunk]
        folders = pa.array([PurePosixPath(name).parent.name for name in names], pa.string())
        yield Chunk(items, pa.array(names, pa.string()), {FOLDER: folders} if reading.label else {})
