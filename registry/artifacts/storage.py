"""Reads and writes the artifact store, which is a folder or a bucket."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from django.core.files.storage import FileSystemStorage, storages

from batchline.core.errors import Unavailable
from batchline.core.system.disk import DISK_FULL, DiskFull, is_disk_full, sync_path

logger = logging.getLogger(__name__)


class SyncedStorage(FileSystemStorage):
    """A folder storage that syncs each file to disk before `save` returns.

    A power cut therefore cannot leave a row whose file is missing.
    """

    def save(self, name: str | None, content: Any, max_length: int | None = None) -> str:
        saved = super().save(name, content, max_length)
        for part in (Path(saved), *Path(saved).parents):
            sync_path(self.path(str(part)))
        return saved


def open_stored(name: str, start: int = 0) -> IO[bytes]:
    """Open a stored file as a stream from the offset `start`, or raise FileNotFoundError.

    The stream may not be seekable. It is used in place of django-storages' own file, which would
    first copy the whole object to the temporary folder.
    """
    stored: Any = storages["default"].open(name)
    if isinstance(storages["default"], FileSystemStorage):
        stream: IO[bytes] = stored
        stream.seek(start)
    else:
        stream = stored.obj.get(**({"Range": f"bytes={start}-"} if start else {}))["Body"]
    return stream


def download(name: str, target: Path) -> None:
    """Copy a file out of a bucket, in parallel parts that are retried. Raises FileNotFoundError."""
    stored: Any = storages["default"].open(name)
    with stored, target.open("wb") as copy:
        stored.obj.download_fileobj(copy)


def listing(folder: str) -> tuple[list[str], list[str]]:
    """Return a folder's subfolders and files. Both lists are empty if it does not exist."""
    try:
        return storages["default"].listdir(folder)
    except FileNotFoundError:
        return [], []


@contextmanager
def bucket_errors() -> Iterator[None]:
    """Turn boto errors into Unavailable and a full disk into DiskFull. Paths stay in the log."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and is_disk_full(error):
            raise DiskFull(DISK_FULL) from error
        # By name, since boto is an optional extra.
        if not type(error).__module__.startswith(("boto", "s3transfer")):
            raise
        logger.warning("the artifact store failed: %s", error)
        reply = getattr(error, "response", None) or {}
        cause = reply.get("Error", {}).get("Code") or type(error).__name__
        message = f"cannot use the artifact store ({cause}); check BATCHLINE_STORAGE_URL"
        raise Unavailable(message) from error
