"""Configures the Redis that `up` runs for a home, and keeps its files synced."""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from batchline.core.errors import BatchlineError
from batchline.core.system.disk import DiskFull, replace_text
from batchline.core.system.machine import usable_memory
from batchline.home import Home
from batchline.launch.redis_program import Program, fetch_program, installed_programs
from batchline.store.append_only import Gap, sync_files
from batchline.store.connection import REDIS_ERRORS, connect

logger = logging.getLogger(__name__)

# Valkey forked from this Redis, and cannot read the files of a later one.
_FORK = (7, 2)
# A rewrite that runs out of space fills the disk again while it runs.
_REWRITE_PAUSE_SECONDS = 5


def redis_command(home: Home) -> list[str]:
    """Return the command line of a Redis that listens only on the home's socket.

    Its data survives a kill.
    """
    folder = home.redis_folder
    folder.mkdir(exist_ok=True)
    options = {
        "port": 0,
        "unixsocket": home.redis_socket,
        "unixsocketperm": 700,
        "dir": folder,
        "logfile": redis_log(home),
        "loglevel": "warning",
        "appendonly": "yes",
        # With everysec, Redis acknowledges writes that it holds back while a sync runs, and a
        # kill loses them. This way each reaches the kernel first; `sync_files` does the rest.
        "appendfsync": "no",
        "save": "",
        # A histogram for each command costs time, and nothing reads it.
        "latency-tracking": "no",
        # Rewriting the append-only file can double this, and the models need memory too.
        "maxmemory": usable_memory() // 4,
        "maxmemory-policy": "noeviction",
    }
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [_choose_program(folder).path, *words]


def keep_synced(home: Home) -> None:
    """Start a thread that syncs Redis's files every second, and rewrites them after a full disk."""
    threading.Thread(target=_keep_synced, args=[home], name="sync", daemon=True).start()


def _keep_synced(home: Home) -> None:
    client = connect(f"unix://{home.redis_socket}")
    failed, rewrite_at = False, 0.0
    while True:
        time.sleep(1)
        with suppress(*REDIS_ERRORS):
            try:
                sync_files(client, home.redis_folder)
            except Gap:
                failed = True
            except DiskFull as error:
                if not failed:
                    logger.error("%s (%s)", error, home.redis_folder)
                failed = True
                continue
            if failed and time.monotonic() > rewrite_at:
                client.bgrewriteaof()
                failed, rewrite_at = False, time.monotonic() + _REWRITE_PAUSE_SECONDS


def redis_log(home: Home) -> Path:
    return home.path / "redis.log"


def redis_answers(home: Home) -> bool:
    """Return whether the home's Redis answers a ping. It does not while it loads its data."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        try:
            connection.connect(str(home.redis_socket))
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith(b"+PONG")
        except OSError:
            return False


def _choose_program(folder: Path) -> Program:
    """Return a server program that can read the folder's data, and record it as the owner."""
    record = folder / "owner.json"
    server, version = "redis", (0, 0)
    try:
        owner = json.loads(record.read_text())
        server, version = owner["server"], tuple(owner["version"])
    except FileNotFoundError:
        pass
    except (ValueError, KeyError, TypeError) as error:
        raise BatchlineError("is damaged; delete it", str(record)) from error

    def can_read(program: Program) -> bool:
        if program.server == server:
            return program.version >= version
        return program.server == "valkey" and version <= _FORK

    program = next(filter(can_read, installed_programs()), None)
    if program is None and (server == "valkey" or version <= _FORK):
        program = fetch_program()
    if program is None or not can_read(program):
        raise BatchlineError(
            f"holds the data of {server} {version[0]}.{version[1]}; put that server or a later one "
            "on PATH, or delete the folder, which loses queued items and stored results",
            str(folder),
        )
    if (program.server, program.version) != (server, version):
        owner = {"format": 1, "server": program.server, "version": program.version}
        replace_text(record, json.dumps(owner))
    return program
