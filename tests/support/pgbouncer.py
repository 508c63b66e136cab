"""A throw-away PgBouncer in transaction mode, before a PostgreSQL of the tests."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.processes import Process, free_port

MISSING = "needs PgBouncer (apt install pgbouncer)"

# In turn over several connections, so that no two transactions in a row share one.
_CONFIG = """
[databases]
* = host={server.hostname} port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
min_pool_size = 4
server_round_robin = 1
"""


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pooled(url):
    """The URL of the same database, through the pool."""
    server, port = urlsplit(url), free_port()
    with tempfile.TemporaryDirectory(prefix="bl-pgbouncer-") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "users").write_text(f'"{server.username}" "{server.password}"\n')
        (folder / "pool.ini").write_text(_CONFIG.format(server=server, port=port))
        # PgBouncer refuses to run as root.
        user = ["-u", "nobody"] if os.getuid() == 0 else []
        process = Process([find_pgbouncer(), *user, "pool.ini"], folder / "log", cwd=folder)
        try:
            process.wait_until(lambda: "listening on" in process.log, "PgBouncer listens")
            yield url.replace(f":{server.port}/", f":{port}/")
        finally:
            process.kill()
