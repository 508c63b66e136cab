"""A folder of files as one archive, which is how a job takes it."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from batchline.core.errors import BadRequest


@contextmanager
def as_one_file(path: Path) -> Iterator[Path]:
    """The file itself or, for a folder, a temporary zip of its files, sorted by path."""
    if not path.is_dir():
        yield path
        return
    names = sorted(p.relative_to(path).as_posix() for p in path.rglob("*") if p.is_file())
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch) / f"{path.resolve().name[:100] or 'folder'}.zip"
        try:
            with archive.open("wb") as target:
                pack(((n, (path / n).open("rb")) for n in names if not is_hidden(n)), target)
        except OSError as error:
            raise BadRequest(error.strerror or str(error), error.filename or str(path)) from error
        yield archive


def pack(files: Iterable[tuple[str, IO[bytes]]], target: IO[bytes]) -> None:
    """Write a zip, and close each file. Nothing is compressed, since images already are."""
    with zipfile.ZipFile(target, "w") as archive:
        for name, file in files:
            entry = zipfile.ZipInfo(name.encode(errors="replace").decode())
            with file, archive.open(entry, "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member, 2**20)


def is_hidden(path: str) -> bool:
    """Whether an operating system or a tool, not the user, put this file there."""
    return any(
        (part.startswith(".") and part not in (".", ".."))
        or part in ("__MACOSX", "Thumbs.db", "desktop.ini")
        for part in path.split("/")
    )
