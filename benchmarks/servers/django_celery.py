"""The usual Django design: gunicorn with 4 workers, and a Celery worker with its defaults."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchline.home import Home
from batchline.launch.embedded_redis import redis_answers, redis_command
from benchmarks import stacks
from benchmarks.servers import Route, Server
from benchmarks.tunings import Tuning, variables
from benchmarks.wires import NATIVE
from benchmarks.workloads import Prepared
from tests.support.processes import Process, free_port

ROWS = {"django": "The usual Django design"}
_APP = "benchmarks.peers.django_celery"


def tunings(each: Prepared) -> list[Tuning]:
    # A field for each of an image's numbers takes about a second, too slow to measure here.
    return [] if each.workload.binary else [Tuning()]


@contextmanager
def serve(each: Prepared, tuning: Tuning, folder: Path) -> Iterator[Server]:
    home, port = Home(folder), free_port()
    address = f"127.0.0.1:{port}"
    env = variables(each, tuning, port) | {"PEER_REDIS_URL": f"redis+socket://{home.redis_socket}"}
    with ExitStack() as running:

        def start(name: str, *command: object) -> Process:
            return running.enter_context(stacks.peer(command, folder / f"{name}.log", env))

        # The same server as batchline's, but spared the writing to disk.
        redis = start("redis", *redis_command(home), "--appendonly", "no", "--save", "")
        redis.wait_until(lambda: redis_answers(home), "Redis answers")
        python = (sys.executable, "-m")
        worker = start("celery", *python, "celery", f"--app={_APP}", "worker", "--without-mingle")
        web = start(
            "web", *python, "gunicorn", "--workers=4", "--preload", f"--bind={address}", _APP
        )
        web.wait_until(lambda: stacks.status_of(f"http://{address}/"), "it answers")
        route = Route("django", f"http://{address}/predict", NATIVE)
        yield Server([route], [redis.pid, worker.pid, web.pid])
