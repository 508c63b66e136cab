"""Packs a folder of files into one archive, which is how a job takes it."""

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
    """Yield the file itself, a temporary copy of a pipe, or a zip of a folder sorted by path."""
    is_pipe = path.is_fifo()
    if not (is_pipe or path.is_dir()):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        one = Path(
            scratch, path.name if is_pipe else f"{path.resolve().name[:100] or 'folder'}.zip"
        )
        try:
            with one.open("wb") as target:
                (_copy if is_pipe else _pack_folder)(path, target)
        except OSError as error:
            raise BadRequest(error.strerror or str(error), error.filename or str(path)) from error
        yield one


def is_bucket_url(path: object) -> bool:
    """Return whether this is an address that the server reads or writes, and not a local path."""
    return isinstance(path, str) and path.startswith("s3://")


def _copy(pipe: Path, target: IO[bytes]) -> None:
    with pipe.open("rb") as source:
        shutil.copyfileobj(source, target, 2**20)


def _pack_folder(folder: Path, target: IO[bytes]) -> None:
    names = sorted(file.relative_to(folder).as_posix() for file in _files_in(folder))
    pack(((name, (folder / name).open("rb")) for name in names), target)


def _files_in(folder: Path, inside: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield a folder's files. Unlike `rglob`, it follows links and hides nothing unreadable."""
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
    """Return whether an operating system or a tool, not the user, put this file there."""
    return any(
        (part.startswith(".") and part not in (".", ".."))
        or part in ("__MACOSX", "Thumbs.db", "desktop.ini")
        for part in path.split("/")
    )
