"""A folder of files as one archive, which is how a job takes it."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from batchline.core.errors import BadRequest, encodable


@contextmanager
def as_one_file(path: Path) -> Iterator[Path]:
    """The file itself or, for a folder, a temporary zip of its files, sorted by path."""
    if not path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch) / f"{path.resolve().name[:100] or 'folder'}.zip"
        try:
            names = sorted(file.relative_to(path).as_posix() for file in _files_in(path))
            with archive.open("wb") as target:
                pack(((name, (path / name).open("rb")) for name in names), target)
        except OSError as error:
            raise BadRequest(error.strerror or str(error), error.filename or str(path)) from error
        yield archive


def _files_in(folder: Path, inside: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Unlike `rglob`, it leaves out neither a linked folder nor what cannot be read."""
    if (real := folder.resolve()) in inside:
        return
    for entry in folder.iterdir():
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _files_in(entry, inside | {real})
        elif entry.is_file() or not entry.exists():
            yield entry


def pack(files: Iterable[tuple[str, IO[bytes]]], target: IO[bytes]) -> None:
    """Write a zip, and close each file. Nothing is compressed, since images already are."""
    with zipfile.ZipFile(target, "w") as archive:
        for name, file in files:
            entry = zipfile.ZipInfo(encodable(name))
            with file, archive.open(entry, "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member, 2**20)


def is_hidden(path: str) -> bool:
    """Whether an operating system or a tool, not the user, put this file there."""
    return any(
        (part.startswith(".") and part not in (".", ".."))
        or part in ("__MACOSX", "Thumbs.db", "desktop.ini")
        for part in path.split("/")
    )
