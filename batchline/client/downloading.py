"""Downloads a version's files into a folder, and checks each against its registered digest."""

import hashlib
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

from batchline.client.interfaces import Data, Registry
from batchline.client.versions import number_of
from batchline.core.errors import BatchlineError, Conflict, RetryLater

_ATTEMPTS = 4


def download(
    registry: Registry,
    ref: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    progress: Callable[[int], object] | None = None,
) -> Path:
    """Download a version's files into `folder`, by default `NAME-N`, and return that folder.

    No file appears until all have arrived and match their digests. One that is there already is
    kept if it is the same, and replaced only with `overwrite`. `progress` gets each count of bytes.
    """
    name, number = number_of(registry, ref)
    if (artifact := registry.version(name, number)["artifact"]) is None:
        raise Conflict(f"{name}@{number} failed, and has no files")
    target = Path(f"{name}-{number}" if folder is None else folder).expanduser()
    try:
        files = [file for file in artifact["files"] if _is_needed(file, target, overwrite)]
        target.parent.mkdir(parents=True, exist_ok=True)
        # On the folder's own file system, so that the files can be moved into place.
        beside = target if target.exists() else target.parent
        with TemporaryDirectory(prefix=".download-", dir=beside) as scratch:
            staged = Path(scratch, "new")
            for file in files:
                read = partial(registry.read_file, name, number, file["path"])
                _fetch(read, file, staged / file["path"], progress)
            if target.exists():
                _move_in([file["path"] for file in files], staged, target, Path(scratch, "old"))
            else:
                staged.rename(target)
    except OSError as error:
        raise BatchlineError(f"cannot be written: {error.strerror}", str(target)) from error
    return target


def _is_needed(file: Data, folder: Path, overwrite: bool) -> bool:
    """Return whether the folder lacks a file. Raise if it may not be written there."""
    name = file["path"]
    parts = name.replace("\\", "/").split("/")
    drives = os.name == "nt" and any(PureWindowsPath(part).drive for part in parts)
    if {"", ".", ".."} & set(parts) or "\0" in name or drives:
        raise BatchlineError(f"the version lists {name[:200]!r}, which is not a path in a folder")
    path = folder / name
    if not os.path.lexists(path):
        return True
    if path.is_dir():
        raise Conflict("is a folder, where the version has a file", str(path))
    if path.is_file() and path.stat().st_size == file["size"]:
        with path.open("rb") as present:
            if _digest(iter(partial(present.read, 2**20), b"")) == file["sha256"]:
                return False
    if not overwrite:
        raise Conflict("exists, and differs; choose another folder, or --overwrite", str(path))
    return True


def _fetch(
    read: Callable[[], Generator[bytes, None, None]],
    file: Data,
    path: Path,
    progress: Callable[[int], object] | None,
) -> None:
    """Write one file at `path`, starting again if the connection breaks."""

    def written() -> Iterator[bytes]:
        with path.open("wb") as copy, closing(read()) as chunks:
            for chunk in chunks:
                copy.write(chunk)
                yield chunk
                if progress:
                    progress(len(chunk))
                if copy.tell() > file["size"]:
                    return

    path.parent.mkdir(parents=True, exist_ok=True)
    # On a file system that ignores case, two of the version's names may be one.
    path.touch(exist_ok=False)
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            digest = _digest(written())
            break
        except RetryLater:
            if attempt == _ATTEMPTS:
                raise
            time.sleep(0.25 * 2**attempt)
    if digest != file["sha256"]:
        problem = "its digest differs from the registered one, so nothing was written"
        raise BatchlineError(problem, file["path"])


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _move_in(names: list[str], staged: Path, folder: Path, replaced: Path) -> None:
    """Move the staged files into a folder that exists. If one move fails, undo the others."""
    replaced.mkdir()
    with ExitStack() as undo:
        for index, name in enumerate(names):
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                undo.callback(path.rename(replaced / str(index)).replace, path)
            (staged / name).rename(path)
            undo.callback(path.unlink)
        undo.pop_all()
