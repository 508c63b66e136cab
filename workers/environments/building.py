"""Builds the environment of a lock, once for all the versions and workers that share it."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path

from batchline.core.config.environment import Lock
from workers.environments import uv
from workers.environments.environment import Environment
from workers.environments.folders import Flock, is_ready, key_of, make_once, place
from workers.environments.pythons import find_python
from workers.environments.steps import Steps

# The user of an environment that was built ahead of time, and that is therefore kept.
AHEAD = "ahead"


def is_built(lock: Lock) -> bool:
    return is_ready(*_paths(lock))


def open_environment(lock: Lock, user: str, trusted: bool, steps: Steps) -> Environment:
    """Return a lock's environment, after building it if need be. `user` is a version's uid."""
    folder, python = _paths(lock)
    hold = Flock(f"{folder.name}.used")

    def build(making: int) -> None:
        started = time.monotonic()
        base = find_python(lock.python, steps)
        steps.say(f"building the environment {folder.name}, of {len(lock.packages)} packages")
        (folder / "users").mkdir()
        (folder / "python.txt").write_text(lock.python)
        uv.install_lock(lock, base, folder, trusted, steps, [making])
        steps.say(f"built the environment {folder.name} in {time.monotonic() - started:.0f} s")

    try:
        hold.wait(steps, fcntl.LOCK_SH)
        if not is_ready(folder, python):
            make_once(folder, python, build, steps)
        elif not (folder / "users" / user).exists():
            steps.say(f"using the environment {folder.name}, which is built already")
    except BaseException:
        hold.release()
        raise
    # The folder may be a read-only part of an image.
    with suppress(OSError):
        (folder / "users" / user).touch()
    return Environment(python, hold)


def _paths(lock: Lock) -> tuple[Path, Path]:
    folder = place("built", key_of(lock))
    return folder, folder / "venv" / "bin" / "python"
