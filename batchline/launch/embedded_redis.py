"""The Redis that belongs to one home: its command line, and who may open its data."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from batchline.core.errors import BatchlineError
from batchline.home import Home
from batchline.launch.redis_program import Program, fetch_program, installed_programs

# Valkey forked from this Redis, and cannot read the files of a later one.
_FORK = (7, 2)


def redis_command(home: Home) -> list[str]:
    """A server that listens only on the home's socket, and keeps its data through a kill."""
    folder = home.path / "redis"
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
        # kill loses them. This way each reaches the kernel first; `keep_synced` does the rest.
        "appendfsync": "no",
        "save": "",
        # A histogram for each command costs time, and nothing reads it.
        "latency-tracking": "no",
        # Rewriting the append-only file can double this, and the models need room too.
        "maxmemory": psutil.virtual_memory().total // 4,
        "maxmemory-policy": "noeviction",
    }
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [_claim(folder).path, *words]


def keep_synced(home: Home) -> None:
    """Put the server's writes on the disk once a second, for as long as this process lives."""

    def sync() -> None:
        while True:
            time.sleep(1)
            # A rewrite deletes files, and Redis itself reports a failing disk.
            with suppress(OSError):
                for path in home.path.glob("redis/appendonlydir/*.incr.aof"):
                    with path.open("rb") as file:
                        os.fsync(file.fileno())

    threading.Thread(target=sync, name="sync", daemon=True).start()


def redis_log(home: Home) -> Path:
    return home.path / "redis.log"


def redis_answers(home: Home) -> bool:
    """False too while the server still loads its data."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        try:
            connection.connect(str(home.redis_socket))
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith(b"+PONG")
        except OSError:
            return False


def _claim(folder: Path) -> Program:
    """A program that can read the folder, recorded as its owner."""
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
    draft = record.with_suffix(".new")
    draft.write_text(
        json.dumps({"format": 1, "server": program.server, "version": program.version})
    )
    draft.replace(record)
    return program
