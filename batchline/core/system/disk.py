"""Makes writes survive a power cut, and recognises a full disk."""

import errno
import fcntl
import os
import sys
import tempfile
from pathlib import Path

from batchline.core.errors import Unavailable

DISK_FULL = "the disk is full; make room on it, as by deleting jobs or versions"


class DiskFull(Unavailable):
    """Something could not be written because the disk is full."""


def sync_path(path: str | Path) -> None:
    """Return once a file's content, or a folder's list of names, is on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":
            # There, fsync leaves the data in the drive's cache.
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        else:
            os.fsync(fd)
    except OSError as error:
        # Some network file systems cannot sync a folder, or cannot flush the drive's cache.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        if not Path(path).is_dir():
            os.fsync(fd)
    finally:
        os.close(fd)


def replace_text(path: Path, text: str, mode: int = 0o600) -> None:
    """Write a file so that a crash leaves either all of its old text or all of the new."""
    fd, name = tempfile.mkstemp(dir=path.parent)
    draft = Path(name)
    try:
        with os.fdopen(fd, "w") as file:
            file.write(text)
        draft.chmod(mode)
        sync_path(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_path(path.parent)


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether this error, or one that led to it, is a full disk's.

    It knows the errors of files, SQLite and PostgreSQL.
    """
    while error is not None:
        if (
            isinstance(error, DiskFull)
            or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            or getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
            or getattr(error, "sqlstate", "") == "53100"
        ):
            return True
        error = error.__cause__ or error.__context__
    return False
