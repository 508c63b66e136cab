"""Repairs append-only files that a full disk or a power cut has left unreadable to Redis."""

import logging
import mmap
import re
import time
from collections.abc import Iterator
from pathlib import Path

from batchline.core.errors import BatchlineError
from batchline.core.system.disk import sync_path
from batchline.store.append_only import listed_files

logger = logging.getLogger(__name__)

_ARRAY = re.compile(rb"\*([1-9]\d{0,9})\r\n")
_STRING = re.compile(rb"\$(\d{1,10})\r\n")
_NOT_ZERO = re.compile(rb"[^\0]")
_BEGIN, _COMMIT = b"*1\r\n$5\r\nMULTI\r\n", b"*1\r\n$4\r\nEXEC\r\n"


def repair_files(folder: Path) -> bool:
    """Remove the gaps from a stopped Redis's files. Return whether any file has changed."""
    try:
        changed = [_repair(path) for path in listed_files(folder) if ".incr." in path.name]
    except FileNotFoundError:
        return False
    except OSError as error:
        raise BatchlineError(f"cannot be repaired: {error.strerror}", str(folder)) from error
    return any(changed)


def _repair(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    draft = path.with_suffix(".draft")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        spans = list(_whole_spans(data))
        if spans == [(0, len(data))]:
            return False
        try:
            with draft.open("wb") as out, memoryview(data) as view:
                for start, end in spans:
                    out.write(view[start:end])
            sync_path(draft)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        end = spans[-1][1]
        if _NOT_ZERO.search(data, end):
            backup = path.with_suffix(f".damaged-{time.time_ns()}")
            backup.hardlink_to(path)
            logger.warning("%s ends in %d unreadable bytes; see %s", path, len(data) - end, backup)
    draft.replace(path)
    sync_path(path.parent)
    logger.warning("repaired %s", path)
    return True


def _whole_spans(data: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yield the spans of whole transactions between gaps, up to the first that is cut short.

    Nothing past a cut is read, since a caller's tensor there could pass for commands.
    """
    start = whole = at = 0
    in_transaction = False
    while True:
        if end := _command_end(data, at):
            if end - at <= len(_BEGIN) and data[at:end] in (_BEGIN, _COMMIT):
                in_transaction = data[at:end] == _BEGIN
            at = end
            if not in_transaction:
                whole = at
            continue
        yield start, whole
        resumed = _NOT_ZERO.search(data, at)
        if in_transaction or not resumed or resumed.start() == at:
            return
        start = whole = at = resumed.start()


def _command_end(data: mmap.mmap, at: int) -> int | None:
    """Return where the command that starts at `at` ends, or None if it is not whole."""
    if not (array := _ARRAY.match(data, at)):
        return None
    at = array.end()
    for _ in range(int(array[1])):
        if not (string := _STRING.match(data, at)):
            return None
        at = string.end() + int(string[1]) + 2
        if data[at - 2 : at] != b"\r\n":
            return None
    return at
