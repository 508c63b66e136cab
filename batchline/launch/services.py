"""Describes the services that a supervisor runs. The web tier stops first, and Redis last."""

import socket
from collections.abc import Sequence
from functools import partial

from batchline.home import Home
from batchline.launch.embedded_redis import redis_command, redis_log
from batchline.launch.redis_repair import repair_files
from batchline.launch.supervisor import PYTHON, Service

# Just above a version's default run_timeout_ms.
_BATCH_GRACE_SECONDS = 130


def web_services(
    listener: socket.socket, grpc_port: int | None, count: int, grace_seconds: int
) -> list[Service]:
    """Return `count` web servers that accept from one socket. The first also serves gRPC."""
    host = listener.getsockname()[0]
    serve = [*PYTHON, "batchline.cli", "serve", "--host", host, "--fd", str(listener.fileno())]
    grpc = ["--grpc-port", str(grpc_port)] if grpc_port else []
    return [
        Service("the web server", arguments, 0, grace_seconds + 10, listener)
        for arguments in [serve + grpc] + [serve] * (count - 1)
    ]


def worker_services(devices: Sequence[str], pool: str = "default") -> list[Service]:
    worker = [*PYTHON, "batchline.cli", "worker", "--pool", pool, "--device"]
    return [
        Service(f"the worker on {device}", [*worker, device], 1, _BATCH_GRACE_SECONDS)
        for device in devices
    ]


def redis_service(home: Home) -> Service:
    hint, repair = f"see {redis_log(home)}", partial(repair_files, home.redis_folder)
    return Service("Redis", redis_command(home), 2, 30, log_hint=hint, repair=repair)
