"""Finds a Redis or Valkey server on this machine, or downloads one."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from batchline.core.errors import BatchlineError

_OLDEST = (7, 0)
_FETCH_SECONDS = 300


@dataclass(frozen=True)
class Program:
    """A Redis or Valkey executable, with its version."""

    path: str
    # "redis" or "valkey", whatever the file is called.
    server: str
    version: tuple[int, int]


def installed_programs() -> Iterator[Program]:
    """Yield the servers on PATH, then the one downloaded earlier. Skip any that is too old."""
    for name in ("valkey-server", "redis-server", _cache() / "valkey-9/bin/valkey-server"):
        path = shutil.which(name)
        program = _identify(path) if path else None
        if program and program.version >= _OLDEST:
            yield program


def fetch_program() -> Program:
    """Download Valkey from conda-forge, once for each user. All homes share it."""
    prefix = _cache() / "valkey-9"
    path = str(prefix / "bin/valkey-server")
    reason = ""
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix.parent / "valkey.lock"):
            # The installer crashes now and then, so it runs apart and gets a second try.
            for _ in range(2):
                if not _identify(path):
                    reason = _install(prefix)
            if program := _identify(path):
                return program
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = str(error)
    raise BatchlineError(
        f"found no Redis 7 or later, and could not fetch Valkey ({reason}); install one "
        "(`apt install redis-server` or `brew install valkey`), or set BATCHLINE_REDIS_URL"
    )


def _install(prefix: Path) -> str:
    """Run the installer, and return the reason to report if the program is then missing."""
    print(f"Fetching Valkey, a Redis server, from conda-forge into {prefix}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=prefix.parent) as scratch:
        command = [sys.executable, "-P", "-m", "batchline.launch.fetch_conda"]
        command += [f"{scratch}/prefix", scratch, "valkey-server>=9,<10"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_FETCH_SECONDS)
        if _identify(f"{scratch}/prefix/bin/valkey-server"):
            shutil.rmtree(prefix, ignore_errors=True)
            Path(scratch, "prefix").rename(prefix)
    lines = result.stderr.strip().splitlines()
    return lines[-1].strip() if lines else "it does not run on this machine"


def _identify(path: str) -> Program | None:
    try:
        output = subprocess.run([path, "--version"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"erver v=(\d+)\.(\d+)", output)
    if match is None:
        return None
    server = "redis" if output.startswith(b"Redis") else "valkey"
    return Program(path, server, (int(match[1]), int(match[2])))


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "batchline"
