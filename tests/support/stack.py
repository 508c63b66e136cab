"""A real installation in a temporary home, entered as a user enters it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx

from batchline.home import Home
from batchline.launch.embedded_redis import redis_answers, redis_command
from batchline.store.connection import connect
from tests.support import forker
from tests.support.processes import Process, free_port

BATCHLINE = [sys.executable, "-P", "-m", "batchline.cli"]
# Through the public commands, since the source may be an earlier release's.
_KEYS = """
from batchline.cli import main
main("key create tests".split(), standalone_mode=False)
main("key create tests-manage --scope manage --may-trust-code".split(), standalone_mode=False)
"""
_MIGRATE = """
from django.core.management import call_command
from django.db import connection
call_command("migrate", verbosity=0)
connection.close()
"""


class Stack:
    """`variables` are added to the environment of every process, as in BATCHLINE_MAX_ITEMS=4.

    `url` and `http` reach the web process that was started last; `http` sends `key`.
    """

    open = []
    _empty_database = None

    def __init__(self, folder, **variables):
        Stack.open.append(self)
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.home.mkdir(mode=0o700, parents=True)
        # Without cached bytecode, each process spends seconds compiling its libraries.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("BATCHLINE_", "DJANGO_", "PYTHONDONTWRITEBYTECODE"))
        }
        self.env = inherited | {"BATCHLINE_HOME": str(self.home)} | _texts(variables)
        self.processes = []
        self._forkers, self._forking = {}, threading.Lock()
        self.url = self.key = self.manage_key = None
        self.up = self.redis = self.web = self.worker = None
        # Idle connections are dropped early, so that none is reused after its server is killed.
        self.http = httpx.Client(
            timeout=90, trust_env=False, limits=httpx.Limits(keepalive_expiry=0.2)
        )

    @property
    def redis_url(self):
        return self.env.get("BATCHLINE_REDIS_URL") or f"unix://{Home(self.home).redis_socket}"

    def redis_client(self):
        return connect(self.redis_url)

    @property
    def manage_headers(self):
        return {"Authorization": f"Bearer {self.manage_key}"}

    def cli(self, *arguments, check=True, env=None, **options):
        """Run `batchline ...` to its end. With `check`, a failure fails the test."""
        return self._run([*BATCHLINE, *arguments], check, env, **options)

    def python(self, code):
        """Run code with Django set up for this home, and return what it printed."""
        result = forker.run(self._forker(), code)
        assert result.returncode == 0, f"{code}\nfailed:\n{result.stderr}"
        return result.stdout

    def register(self, name, source, config=None, trust_code=False, alias=None):
        """Returns `name@N`, once it is ready. `config` is a dict, or a file's path."""
        if isinstance(config, dict):
            with tempfile.NamedTemporaryFile(
                "w", suffix=".json", dir=self.folder, delete=False
            ) as file:
                json.dump(config, file)
            config = file.name
        options = ["--config", config] if config else []
        options += ["--trust-code"] if trust_code else []
        options += ["--alias", alias] if alias else []
        arguments = [str(word) for word in ("register", name, source, *options)]
        return self.python(f"from batchline.cli import main; main({arguments!r})").strip()

    def predict(self, ref, *inputs, **fields):
        """The response to one item for each dict of inputs."""
        body = {"items": [{"inputs": item} for item in inputs], **fields}
        return self.http.post(f"/api/v1/models/{ref}/predict", json=body)

    def status_of(self, path, url=None):
        """None if nothing answers."""
        try:
            return self.http.get(f"{url or self.url}{path}", timeout=5).status_code
        except httpx.TransportError:
            return None

    def migrate(self):
        """Make the tables and the two keys."""
        if not self._copy_tables(self.env):
            self.python(_MIGRATE)
        self.use_keys(*self.python(_KEYS).split())

    def use_keys(self, key, manage_key):
        self.key, self.manage_key = key, manage_key
        self.http.headers["Authorization"] = f"Bearer {key}"

    def start(self, *arguments, **variables):
        """Start `batchline ...`, and wait for nothing."""
        return self._start([*BATCHLINE, *arguments], arguments[0], variables)

    def start_python(self, code):
        return self._start([sys.executable, "-P", "-c", code], "python", {})

    def start_up(self, *options, port=None, bare=False, **variables):
        """Returns once `up` says that it is ready. With `bare`, it makes the tables itself."""
        if not bare:
            self._copy_tables(self.env | variables)
        port = port or free_port()
        self.up = up = self.start("up", "--port", port, *options, **variables)
        self.url = self.http.base_url = up.url = f"http://127.0.0.1:{port}"
        up.wait_until(lambda: "batchline is ready" in up.log, "it is ready")
        if self.key is None:
            self.use_keys(*self.python(_KEYS).split())
        return up

    def start_redis(self):
        """The home's own Redis, with the data that an earlier one left."""
        home = Home(self.home)
        self.redis = self._start(redis_command(home), "redis", {})
        self.redis.wait_until(lambda: redis_answers(home), "Redis answers")
        return self.redis

    def start_web(self, *options, port=None, **variables):
        """Returns once it is alive. The process has a `url` and a `port`."""
        port = port or free_port()
        self.web = web = self.start("serve", "--port", port, *options, **variables)
        web.port = port
        self.url = self.http.base_url = web.url = f"http://127.0.0.1:{port}"
        web.wait_until(lambda: self.status_of("/healthz", web.url) == 200, "it answers")
        return web

    def start_worker(self, pool="default", **variables):
        """Returns at once. The process is Celery's parent; the models run in its child."""
        self.worker = self.start("worker", "--device", "cpu", "--pool", pool, **variables)
        return self.worker

    def wait_ready(self):
        (self.web or self.up).wait_until(lambda: self.status_of("/readyz") == 200, "/readyz")

    def logs(self):
        return "\n".join(f"--- {p.log_path.name}\n{p.log[-6000:]}" for p in self.processes)

    def close(self):
        Stack.open.remove(self)
        self.http.close()
        for process in reversed(self.processes):
            process.kill()
        for process, folder in self._forkers.values():
            process.kill()
            shutil.rmtree(folder)

    def _copy_tables(self, variables):
        """Give a new home a migrated SQLite database, which is made once. Says whether it did."""
        database = self.home / "db.sqlite3"
        if "BATCHLINE_DATABASE_URL" in variables or database.exists():
            return False
        if Stack._empty_database:
            database.write_bytes(Stack._empty_database)
        else:
            self.python(_MIGRATE)
            Stack._empty_database = database.read_bytes()
        return True

    def _forker(self):
        """The address of one whose settings are those that a new command would get."""
        settings = repr((self.env, Home(Path(self.env["BATCHLINE_HOME"])).shared_settings()))
        with self._forking:
            if settings not in self._forkers:
                # A socket's path must be short.
                folder = tempfile.mkdtemp(prefix="bl-")
                command = [sys.executable, "-P", forker.__file__, f"{folder}/socket"]
                log = Path(folder, "log")
                process = Process(command, log, env=self.env, cwd=self.folder)
                self._forkers[settings] = process, folder
                process.wait_until(lambda: "listening" in process.log, "it listens")
        return f"{self._forkers[settings][1]}/socket"

    def _start(self, arguments, name, variables):
        log = self.folder / f"{name}-{len(self.processes)}.log"
        process = Process(arguments, log, env=self.env | _texts(variables), cwd=self.folder)
        self.processes.append(process)
        return process

    def _run(self, arguments, check, env, **options):
        options = {"cwd": self.folder, "timeout": 200, "text": True} | options
        arguments = [str(argument) for argument in arguments]
        env = self.env | _texts(env or {})
        result = subprocess.run(arguments, env=env, capture_output=True, **options)
        assert not check or result.returncode == 0, f"{arguments[3:]} failed:\n{result.stderr}"
        return result


def _texts(variables):
    return {name: str(value) for name, value in variables.items()}
