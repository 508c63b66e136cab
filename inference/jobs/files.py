"""Stores a job's input, parts and output, under `jobs/ID/` in the artifact store."""

import posixpath
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from django.conf import settings
from django.core.files import File
from django.core.files.storage import FileSystemStorage, storages

from batchline.core.errors import BatchlineError, Unavailable
from batchline.core.system.disk import DiskFull
from registry.artifacts.ownership import check_owner
from registry.artifacts.storage import bucket_errors, download, listing, open_stored

INPUT = "input"
_ROOT = "jobs"
_BLOCK_BYTES = 2**18


def fresh_name(kind: str) -> str:
    """Return a random file name, so that a feeder that lost its lease cannot overwrite a file."""
    return f"{kind}-{secrets.token_hex(8)}"


def save(uid: str, name: str, file: IO[bytes]) -> None:
    file.seek(0)
    try:
        with bucket_errors():
            storages["default"].save(
                _path(uid, name), file if isinstance(file, File) else File(file)
            )
    except DiskFull:
        # What was written of it would keep the disk full.
        delete(uid, [name])
        raise
    except OSError as error:
        raise BatchlineError(f"cannot store the job's files: {error.strerror or error}") from error


def size(uid: str, name: str) -> int:
    with _reading(uid, name) as path:
        return storages["default"].size(path)


def blocks(uid: str, name: str) -> Iterator[bytes]:
    """Stream a file in blocks. If a bucket hangs up on a slow reader, ask it for the rest."""
    done = 0
    while True:
        start = done
        try:
            with _reading(uid, name) as path, closing(open_stored(path, start)) as file:
                while block := file.read(_BLOCK_BYTES):
                    done += len(block)
                    yield block
            return
        except Unavailable:
            if done == start:
                raise


@contextmanager
def workspace(feeder: str) -> Iterator[Path]:
    """Provide a folder for a feeder's copies of an input. If it is killed, `prune` deletes them."""
    folder = scratch() / f"job-{feeder}"
    folder.mkdir(exist_ok=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def local_copy(uid: str, name: str, folder: Path) -> Path:
    """Return a stored file as one on this machine: itself, or a copy of it in `folder`."""
    storage = storages["default"]
    with _reading(uid, name) as path:
        if isinstance(storage, FileSystemStorage):
            return Path(storage.path(path)).resolve(strict=True)
        download(path, folder / name)
    return folder / name


@contextmanager
def _reading(uid: str, name: str) -> Iterator[str]:
    try:
        with bucket_errors():
            yield _path(uid, name)
    except FileNotFoundError:
        raise BatchlineError(f"{_path(uid, name)} is missing from the artifact store") from None


def scratch() -> Path:
    """Return the folder for temporary files.

    It is in the home, since the system's temporary folder is often small or in memory.
    """
    folder: Path = settings.BATCHLINE_HOME.path / "scratch"
    folder.mkdir(exist_ok=True)
    return folder


def names(uid: str) -> set[str]:
    with bucket_errors():
        return set(listing(_path(uid))[1])


def sizes(uid: str) -> dict[str, int]:
    """Return the size of each of a job's files. A bucket is asked once for each thousand."""
    storage: Any = storages["default"]
    if isinstance(storage, FileSystemStorage):
        found = {}
        for name in names(uid):
            with suppress(FileNotFoundError):
                found[name] = storage.size(_path(uid, name))
        return found
    folder = posixpath.join(storage.location, _path(uid), "")
    with bucket_errors():
        objects = storage.bucket.objects.filter(Prefix=folder)
        return {each.key.removeprefix(folder): each.size for each in objects}


def delete(uid: str, only: Collection[str] | None = None) -> None:
    """Delete all of a job's files, or `only` those named."""
    storage = storages["default"]
    if only is None and isinstance(storage, FileSystemStorage):
        shutil.rmtree(storage.path(_path(uid)), ignore_errors=True)
        return
    with bucket_errors():
        for name in names(uid) if only is None else only:
            storage.delete(_path(uid, name))


def delete_leftovers(known: Collection[str], feeders: Collection[str], before: datetime) -> None:
    """Delete what killed processes left: copies of inputs, and old files of no job.

    Raises Conflict if those files may be another installation's.
    """
    for copy in scratch().glob("job-*"):
        if copy.name.removeprefix("job-") not in feeders:
            shutil.rmtree(copy, ignore_errors=True) if copy.is_dir() else copy.unlink(True)
    storage = storages["default"]
    with bucket_errors(), suppress(FileNotFoundError):
        for uid in set(listing(_ROOT)[0]).difference(known):
            times = [storage.get_modified_time(_path(uid, name)) for name in names(uid)]
            if times and max(times) < before and _path(uid) not in check_owner(to_delete=True):
                delete(uid)


def _path(*parts: str) -> str:
    return "/".join((_ROOT, *parts))
