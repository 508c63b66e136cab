"""A job's files, under `jobs/ID/` in the artifact store: its input, its parts and its output."""

import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO

from django.conf import settings
from django.core.files import File
from django.core.files.storage import FileSystemStorage, storages

from batchline.core.errors import BatchlineError
from registry.artifacts import bucket_errors

INPUT = "input"
_ROOT = "jobs"


def fresh_name(kind: str) -> str:
    """No two feeders write the same file, even if one has lost its lease and does not know."""
    return f"{kind}-{secrets.token_hex(8)}"


def save(uid: str, name: str, file: IO[bytes]) -> None:
    file.seek(0)
    try:
        with bucket_errors():
            storages["default"].save(
                _path(uid, name), file if isinstance(file, File) else File(file)
            )
    except OSError as error:
        raise BatchlineError(f"cannot store the job's files: {error.strerror or error}") from error


def open_file(uid: str, name: str) -> "File[bytes]":
    try:
        with bucket_errors():
            return storages["default"].open(_path(uid, name))
    except FileNotFoundError:
        raise BatchlineError(f"{_path(uid, name)} is missing from the artifact store") from None


def read(uid: str, name: str) -> bytes:
    with bucket_errors(), open_file(uid, name) as file:
        return bytes(file.read())


@contextmanager
def local_input(uid: str, feeder: str) -> Iterator[Path]:
    storage = storages["default"]
    with open_file(uid, INPUT) as stored:
        if isinstance(storage, FileSystemStorage):
            yield Path(storage.path(_path(uid, INPUT)))
            return
        copy = scratch() / f"job-{feeder}"
        try:
            with bucket_errors(), copy.open("wb") as file:
                shutil.copyfileobj(stored, file, 2**20)
            stored.close()
            yield copy
        finally:
            copy.unlink(missing_ok=True)


def scratch() -> Path:
    """In the home, since the system's temporary folder is often small or in memory."""
    folder: Path = settings.BATCHLINE_HOME.path / "scratch"
    folder.mkdir(exist_ok=True)
    return folder


def names(uid: str) -> set[str]:
    with bucket_errors(), suppress(FileNotFoundError):
        return set(storages["default"].listdir(_path(uid))[1])
    return set()


def delete(uid: str, only: Collection[str] | None = None) -> None:
    storage = storages["default"]
    if only is None and isinstance(storage, FileSystemStorage):
        shutil.rmtree(storage.path(_path(uid)), ignore_errors=True)
        return
    with bucket_errors():
        for name in names(uid) if only is None else only:
            storage.delete(_path(uid, name))


def delete_strays(known: Collection[str], feeders: Collection[str], before: datetime) -> None:
    """What killed processes left: files of no job, once they are old, and copies of inputs."""
    for copy in scratch().glob("job-*"):
        if copy.name.removeprefix("job-") not in feeders:
            copy.unlink(missing_ok=True)
    storage = storages["default"]
    with bucket_errors(), suppress(FileNotFoundError):
        for uid in set(storage.listdir(_ROOT)[0]).difference(known):
            times = [storage.get_modified_time(_path(uid, name)) for name in names(uid)]
            if times and max(times) < before:
                delete(uid)


def _path(*parts: str) -> str:
    return "/".join((_ROOT, *parts))
