"""Reads a zip or tar archive in which each file is a row. Nothing is unpacked to disk."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from batchline.codecs.files.folders import is_hidden
from batchline.codecs.files.unpacking import UNPACKING_ERRORS
from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.checks import check_rows
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import TEXTS, object_array
from batchline.core.errors import BadRequest, InvalidInput, TooLarge, encodable
from inference.jobs.readers.rows import Chunk, Reading, Rows, in_chunks

# Files that often lie beside images, and are skipped. Any other is a row, even if it then fails.
_BESIDE_IMAGES = (".csv", ".json", ".jsonl", ".md", ".txt", ".xml", ".yaml", ".yml")


class _File(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


def read(path: Path, reading: Reading) -> Rows:
    spec = main_input(reading.signature)
    if spec is None or spec.datatype not in TEXTS or spec.shape not in ((), (1,)):
        takes = ", ".join(f"{each.name} ({each})" for each in reading.signature.inputs[:20])
        raise BadRequest(
            "a folder or an archive needs a version that takes one file an item, as one with an "
            f"image translator does; this one takes {takes}"
        )
    if reading.options.keep or reading.options.columns:
        raise BadRequest("a folder has no columns; each result's id is its file's path")
    others = _BESIDE_IMAGES if spec.name == "image" else ()
    count = skipped = size = 0
    for file in _files(path):
        size += file.size
        if size > reading.max_unpacked_bytes:
            raise TooLarge(
                f"the files are larger than {reading.max_unpacked_bytes} bytes "
                "(BATCHLINE_MAX_UNPACKED_BYTES)"
            )
        skipped += file.name.lower().endswith(others)
        count += 1
    rows = (file for file in _files(path) if not file.name.lower().endswith(others))
    notes = [f"files that are left out, since they are not images: {skipped}"] if skipped else []
    return Rows(count - skipped, notes, _chunks(rows, spec, reading))


def _files(path: Path) -> Iterator[_File]:
    """Yield the files in the archive's order. Each must be read before the next is asked for."""
    # A tar is tried first: one whose last file is a zip ends as a zip does.
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            while member := tar.next():
                # It would remember every member.
                tar.members.clear()  # type: ignore[attr-defined]
                if not is_hidden(member.name) and not member.isdir():
                    name = encodable(member.name.removeprefix("./"))
                    yield _File(name, member.size, partial(_from_tar, tar, member))
            _check_end(tar)
        return
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.is_dir() and not is_hidden(entry.filename):
                yield _File(entry.filename, entry.file_size, partial(_from_zip, archive, entry))


def _check_end(tar: tarfile.TarFile) -> None:
    """Raise if the archive did not end properly.

    tarfile takes a damaged header for the end, and stops short of a gzip's checksum.
    """
    assert tar.fileobj
    tar.fileobj.seek(tar.offset)
    rest = tar.fileobj.read(2**20)
    if not rest.startswith(bytes(tarfile.BLOCKSIZE)):
        raise tarfile.ReadError(f"it is cut short or damaged, {tar.offset} bytes in")


def _from_tar(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member) if member.isfile() else None
    if file is None:
        raise InvalidInput("this is a link or a device, not a file")
    return file.read()


def _from_zip(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    try:
        with archive.open(entry) as file:
            # Without a size, zipfile would inflate everything first and trim it afterwards.
            return file.read(entry.file_size)
    except UNPACKING_ERRORS as error:
        raise InvalidInput(f"cannot unpack this file: {str(error)[-200:]}") from None


def _chunks(files: Iterator[_File], spec: TensorSpec, reading: Reading) -> Iterator[Chunk]:
    def row(file: _File) -> tuple[_File, dict[str, object] | InvalidInput]:
        limit = reading.limits.max_body_bytes
        try:
            if file.size > limit:
                raise InvalidInput(f"larger than {limit} bytes (BATCHLINE_MAX_BODY_BYTES)")
            return file, {spec.name: object_array([file.read()], spec.shape)}
        except InvalidInput as error:
            return file, InvalidInput(error.message, spec.name)

    for chunk in in_chunks(map(row, files), lambda pair: pair[0].size):
        parameters = [reading.options.parameters] * len(chunk)
        items = check_rows(reading.signature, [row for _, row in chunk], parameters)
        yield Chunk(items, pa.array([file.name for file, _ in chunk], pa.string()))
