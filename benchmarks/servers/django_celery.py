"""The usual Django design: gunicorn with 4 workers, and a Celery worker with its defaults."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from batchline.home import Home
from batchline.launch.embedded_redis import redis_answers, redis_command
from benchmarks import stacks
from benchmarks.servers import Route, Server
from benchmarks.wires import NATIVE
from benchmarks.workloads import Prepared
from tests.support.processes import Process, free_port

ROWS = {"django": "The usual Django design"}
_APP = "benchmarks.peers.django_celery"


@contextmanager
def serve(rows: Sequence[str], workloads: Sequence[Prepared], folder: Path) -> Iterator[Server]:
    models = {
        each.name: {
            "path": str(each.model),
            "inputs": {name: (x.dtype.name, x.shape[1:]) for name, x in each.inputs.items()},
        }
        for each in workloads
        # A field for each of an image's numbers takes about a second, too slow to measure here.
        if not each.workload.binary
    }
    home, address = Home(folder), f"127.0.0.1:{free_port()}"
    variables = {
        "PEER_MODELS": json.dumps(models),
        "PEER_REDIS_URL": f"redis+socket://{home.redis_socket}",
    }
    with ExitStack() as running:

        def start(name: str, *command: object) -> Process:
            return running.enter_context(stacks.peer(command, folder / f"{name}.log", **variables))

        # The same server as batchline's, but spared the writing to disk.
        redis = start("redis", *redis_command(home), "--appendonly", "no", "--save", "")
        redis.wait_until(lambda: redis_answers(home), "Redis answers")
        python = (sys.executable, "-m")
        worker = start("celery", *python, "celery", f"--app={_APP}", "worker", "--without-mingle")
        web = start("web", *python, "gunicorn", "--workers=4", f"--bind={address}", _APP)
        web.wait_until(lambda: stacks.status_of(f"http://{address}/"), "it answers")
        routes = [
            Route("django", name, f"http://{address}/models/{name}/predict", NATIVE)
            for name in models
        ]
        yield Server(routes, [redis.pid, worker.pid, web.pid])
