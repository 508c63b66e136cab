"""Lists and opens the files of a zip or tar archive, which is how a job holds a folder."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from batchline.codecs.files.folders import is_hidden
from batchline.core.errors import InvalidInput, TooLarge, encodable

# Files that often lie beside a folder's data, and are skipped.
BESIDE_DATA = (".csv", ".json", ".jsonl", ".md", ".txt", ".xml", ".yaml", ".yml")


class ArchivedFile(NamedTuple):
    """A file in an archive. `open` raises InvalidInput for a link or a device."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]


def files_in(path: Path, max_bytes: int) -> Iterator[ArchivedFile]:
    """Yield the files in the archive's order. Each must be read before the next is asked for."""
    size = 0
    # A tar is tried first: one whose last file is a zip ends as a zip does.
    for file in _in_tar(path) if tarfile.is_tarfile(path) else _in_zip(path):
        if (size := size + file.size) > max_bytes:
            raise TooLarge(
                f"the files are larger than {max_bytes} bytes (BATCHLINE_MAX_UNPACKED_BYTES)"
            )
        yield file


def _in_zip(path: Path) -> Iterator[ArchivedFile]:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.is_dir() and not is_hidden(entry.filename):
                yield ArchivedFile(entry.filename, entry.file_size, partial(archive.open, entry))


def _in_tar(path: Path) -> Iterator[ArchivedFile]:
    with tarfile.open(path) as tar:
        while member := tar.next():
            # It would remember every member.
            tar.members.clear()  # type: ignore[attr-defined]
            if not is_hidden(member.name) and not member.isdir():
                name = encodable(member.name.removeprefix("./"))
                yield ArchivedFile(name, member.size, partial(_open_member, tar, member))
        _check_end(tar)


def _check_end(tar: tarfile.TarFile) -> None:
    """Raise if the archive did not end properly.

    tarfile takes a damaged header for the end, and stops short of a gzip's checksum.
    """
    assert tar.fileobj
    tar.fileobj.seek(tar.offset)
    rest = tar.fileobj.read(2**20)
    if not rest.startswith(bytes(tarfile.BLOCKSIZE)):
        raise tarfile.ReadError(f"it is cut short or damaged, {tar.offset} bytes in")


def _open_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    file = tar.extractfile(member) if member.isfile() else None
    if file is None:
        raise InvalidInput("this is a link or a device, not a file")
    return file
