"""Keeps some disk space in reserve, since deleting a row or starting `up` must itself write."""

import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from batchline.home import Home

_RESERVE_BYTES = 16 * 2**20
# Given up a step at a time, since a busy Redis takes whatever is left over.
_STEP_BYTES = 2**20


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _STEP_BYTES


def keep_reserve(home: Home) -> None:
    """Start a thread that refills the reserve whenever the disk has space to spare."""

    def fill() -> None:
        while True:
            with suppress(OSError), (home.path / "reserve").open("ab") as file:
                if shutil.disk_usage(home.path).free > 2 * _RESERVE_BYTES:
                    # Random, so that a file system that compresses reserves the space too.
                    file.write(os.urandom(max(_RESERVE_BYTES - file.tell(), 0)))
            time.sleep(10)

    threading.Thread(target=fill, name="reserve", daemon=True).start()


def release_reserve(home: Home) -> None:
    """Free a part of the reserve, if the disk is full."""
    reserve = home.path / "reserve"
    with suppress(OSError):
        if is_full(home.path):
            os.truncate(reserve, max(reserve.stat().st_size - _STEP_BYTES, 0))
