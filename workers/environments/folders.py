"""Keeps the folder of environments: its layout, and the locks that processes share it by.

    built/KEY/         An environment: `venv/`, `ready`, and in `users/` a file for each version
    pythons/3.N/       A Python from conda-forge
    resolved/KEY       The lock that a request was last resolved to
    downloads/         uv's cache
    locks/             Empty files, for `flock`

All of it can be built again from the registry, so it is no stored format.
"""

import fcntl
import hashlib
import os
import shutil
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import msgspec
from django.conf import settings

from batchline.core.errors import BatchlineError
from workers.environments.steps import Steps

_READY = "ready"


def place(kind: str, name: str = "") -> Path:
    """Return the path of an entry, after making the folder of its kind."""
    folder: Path = settings.BATCHLINE_ENVIRONMENTS / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def key_of(value: object) -> str:
    """Return a name that equal values share."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:20]


class Flock:
    """A lock that this machine's threads and processes share. It ends when it is dropped."""

    def __init__(self, name: str) -> None:
        self.fd = os.open(place("locks", name), os.O_RDONLY | os.O_CREAT, 0o666)
        self.release = weakref.finalize(self, os.close, self.fd)

    def __enter__(self) -> "Flock":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def take(self, mode: int = fcntl.LOCK_EX) -> bool:
        """Take the lock if it is free, and return whether it was."""
        try:
            fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def wait(self, steps: Steps, mode: int = fcntl.LOCK_EX) -> None:
        while not self.take(mode):
            steps.check()
            time.sleep(0.1)


def is_ready(folder: Path, program: Path) -> bool:
    """Return whether a folder was made to its end, and its Python is still there."""
    return (folder / _READY).exists() and program.exists()


def make_once(folder: Path, program: Path, make: Callable[[int], None], steps: Steps) -> None:
    """Make a folder, or wait for whoever is making it. `make` gets the lock's descriptor."""
    with Flock(f"{folder.name}.making") as making:
        if not making.take():
            steps.say("waiting for an equal build that is under way")
            making.wait(steps)
        if is_ready(folder, program):
            return
        if not settings.BATCHLINE_BUILD:
            raise building_is_off()
        remove(folder)
        folder.mkdir()
        try:
            make(making.fd)
            # After a power cut, a folder that is marked must not hold empty files.
            steps.run(["sync", "-f", folder], folder, {})
            (folder / _READY).touch()
        except BaseException:
            remove(folder)
            raise


def remove(folder: Path) -> None:
    (folder / _READY).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


def building_is_off() -> BatchlineError:
    return BatchlineError(
        "building is off here (BATCHLINE_BUILD=0); build it ahead of time with "
        "`batchline environment build`"
    )
