"""Keep a home that a release really made: `python -m tests.homes.make 0.2.0 [COMMIT]`.

It runs that commit from a git worktree, and writes NAME.tar.gz and NAME.json, which holds the keys
and what the release answered. `test_homes.py` finds the pair. Never make a released home again.
A name such as `unsafe/0.2.0` makes the home that `test_unsafe.py` opens.
"""

import json
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests.homes import contents, unsafe_contents
from tests.support.processes import wait_until
from tests.support.stack import Stack

FOLDER = Path(__file__).parent
# So that nothing in Redis falls due or expires while the home is kept.
FIFTY_YEARS = 50 * 365 * 86400
KEPT = ("db.sqlite3", "secret-key", "artifacts", "redis")


def make(name, commit="HEAD"):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        subprocess.run(["git", "worktree", "add", "--detach", source, commit], check=True)
        stack = Stack(
            Path(scratch, "stack"),
            PYTHONPATH=source,
            BATCHLINE_CALLBACK_URLS=contents.HOOKS,
            BATCHLINE_JOB_TTL_SECONDS=FIFTY_YEARS,
            BATCHLINE_RESULT_TTL_SECONDS=FIFTY_YEARS,
            BATCHLINE_REQUEST_TIMEOUT_SECONDS=FIFTY_YEARS,
        )
        try:
            assert stack.python("import registry; print(registry.__file__)").startswith(str(source))
            record = (unsafe_contents if name.startswith("unsafe/") else contents).fill(stack)
            compact(stack)
            pack(stack.home, FOLDER / f"{name}.tar.gz", private=[scratch, socket.gethostname()])
        finally:
            stack.close()
            subprocess.run(["git", "worktree", "remove", "--force", source], check=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


def compact(stack):
    """Leave the data, without the logs of how it came about."""
    server = stack.start_redis()
    with stack.redis_client() as client:
        # Every Redis and Valkey that batchline supports can read the files of this one.
        assert client.info()["redis_version"].startswith("7.0."), "put Redis 7.0 on PATH"
        # These name the machine, and would have expired within minutes.
        for key in client.scan_iter():
            if 0 < client.ttl(key) < 3600 or key.startswith(b"bl1:celery:"):
                client.delete(key)
        client.config_set("rdbcompression", "no")
        client.bgrewriteaof()
        wait_until(lambda: client.info()["aof_rewrites"])
        wait_until(lambda: not client.info()["aof_rewrite_in_progress"])
    server.terminate()
    with closing(sqlite3.connect(stack.home / "db.sqlite3")) as database:
        database.execute("VACUUM")


def pack(home, archive, private):
    def anonymous(entry):
        data = (home / entry.name).read_bytes() if entry.isfile() else b""
        # A short host name would match by chance.
        assert not [text for text in private if len(text) > 5 and text.encode() in data], entry.name
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:gz") as file:
        for name in KEPT:
            file.add(home / name, name, filter=anonymous)


if __name__ == "__main__":
    make(*sys.argv[1:])
