"""A throw-away PostgreSQL on loopback. To run the suite on one:

python -m tests.support.postgres pytest
"""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.support.processes import Process, free_port

MISSING = "needs PostgreSQL's initdb (apt install postgresql)"


def find_initdb():
    # Debian keeps the server's programs off PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return shutil.which("initdb") or (debian[-1] if debian else None)


class Postgres:
    """A context manager. `stop` and `start` keep the data and the address."""

    def __enter__(self):
        initdb = Path(find_initdb()).resolve()
        self._program = initdb.with_name("postgres")
        # Not in pytest's folder, which another user cannot enter.
        self._folder = Path(tempfile.mkdtemp(prefix="bl-postgres-"))
        self._options = {"cwd": self._folder}
        if os.getuid() == 0:
            # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self._folder, user.pw_uid, user.pw_gid)
            self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        password = secrets.token_hex(8)
        (self._folder / "password").write_text(password)
        (self._folder / "password").chmod(0o644)
        options = "-D data -U tests -A scram-sha-256 --pwfile password -E UTF8 --no-locale -N"
        subprocess.run(
            [initdb, *options.split()], check=True, stdout=subprocess.DEVNULL, **self._options
        )
        self._port = free_port()
        self.url = f"postgres://tests:{password}@127.0.0.1:{self._port}/postgres"
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        command = [self._program, "-D", "data", "-h", "127.0.0.1", "-p", self._port, "-k", "", "-F"]
        self.process = Process(command, self._folder / "log", **self._options)
        self.process.wait_until(self._answers, "PostgreSQL answers")

    def stop(self):
        """Without warning its clients, as in a crash."""
        self.process.terminate(signal.SIGQUIT)
        self.process.kill()

    def _answers(self):
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True


@contextmanager
def fresh_database(server_url):
    """The URL of a new database on that server."""
    name = f"batchline_{secrets.token_hex(6)}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


if __name__ == "__main__":
    if not sys.argv[1:] or not find_initdb():
        sys.exit(MISSING if sys.argv[1:] else __doc__)
    with Postgres() as server:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"TEST_DATABASE_URL": server.url}))
