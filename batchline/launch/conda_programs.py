"""Downloads a program from conda-forge into the user's cache, where all homes share it."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from batchline.core.errors import BatchlineError

_INSTALLER = str(Path(__file__).with_name("fetch_conda.py"))

# Runs the installer's command in a scratch folder. If that fails, it raises BatchlineError.
Install = Callable[[Sequence[str], Path], object]


@dataclass(frozen=True)
class CondaProgram:
    """A program of a conda-forge package. `folder` names its place in the cache."""

    folder: str
    executable: str
    spec: str

    @property
    def prefix(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        return cache / "batchline" / self.folder

    @property
    def path(self) -> Path:
        return self.prefix / "bin" / self.executable

    def fetch(self, install: Install) -> Path:
        """Return the program, downloading it unless it is there and runs.

        Raise BatchlineError with the cause if it cannot be had.
        """
        try:
            self.prefix.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.prefix}.lock"):
                # The installer crashes now and then, so it runs apart and gets a second try.
                with suppress(BatchlineError):
                    self._install(install)
                    return self.path
                self._install(install)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise BatchlineError(str(error)) from error
        return self.path

    def _install(self, install: Install) -> None:
        if _runs(self.path):
            return
        with tempfile.TemporaryDirectory(dir=self.prefix.parent) as scratch:
            prefix, cause = Path(scratch, "prefix"), BatchlineError("it does not run here")
            command = [sys.executable, "-P", _INSTALLER, str(prefix), scratch, self.spec]
            try:
                install(command, Path(scratch))
            except BatchlineError as error:
                # It may have crashed only after its work was done.
                cause = error
            if not _runs(prefix / "bin" / self.executable):
                raise cause
            shutil.rmtree(self.prefix, ignore_errors=True)
            prefix.rename(self.prefix)


def _runs(path: Path) -> bool:
    try:
        return not subprocess.run([path, "--version"], capture_output=True, timeout=60).returncode
    except OSError:
        return False
