"""Finds a Redis or Valkey server on this machine, or downloads one."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from batchline.core.errors import BatchlineError
from batchline.launch.conda_programs import CondaProgram

_OLDEST = (7, 0)
_FETCH_SECONDS = 300
_VALKEY = CondaProgram("valkey-9", "valkey-server", "valkey-server>=9,<10")


@dataclass(frozen=True)
class Program:
    """A Redis or Valkey executable, with its version."""

    path: str
    # "redis" or "valkey", whatever the file is called.
    server: str
    version: tuple[int, int]


def installed_programs() -> Iterator[Program]:
    """Yield the servers on PATH, then the one downloaded earlier. Skip any that is too old."""
    for name in ("valkey-server", "redis-server", _VALKEY.path):
        path = shutil.which(name)
        program = _identify(path) if path else None
        if program and program.version >= _OLDEST:
            yield program


def fetch_program() -> Program:
    """Download Valkey from conda-forge, once for each user. All homes share it."""
    try:
        program = _identify(str(_VALKEY.fetch(_install)))
    except BatchlineError as error:
        raise BatchlineError(
            f"found no Redis 7 or later, and could not fetch Valkey ({error}); install one "
            "(`apt install redis-server` or `brew install valkey`), or set BATCHLINE_REDIS_URL"
        ) from None
    assert program
    return program


def _install(command: Sequence[str], scratch: Path) -> None:
    notice = f"Fetching Valkey, a Redis server, from conda-forge into {_VALKEY.prefix}"
    print(notice, file=sys.stderr)
    result = subprocess.run(command, capture_output=True, text=True, timeout=_FETCH_SECONDS)
    if lines := result.stderr.strip().splitlines():
        raise BatchlineError(lines[-1].strip())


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
