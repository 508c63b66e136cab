"""Redis, two web processes and two workers, to be killed and started again."""

import asyncio
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import psutil

from tests.support.processes import Process, free_port
from tests.support.stack import Stack

# The kinds of process that each service has.
_KINDS_OF = {
    "worker": ("model process", "worker child", "worker parent"),
    "web": ("web",),
    "redis": ("redis",),
}
KINDS = tuple(kind for kinds in _KINDS_OF.values() for kind in kinds)
# A worker or a part of it is killed only while this many of its slots are busy.
_BUSY_SLOTS = 2
_START_TRIES = 20


@dataclass
class _Service:
    """`process` is None while the service is down or starting."""

    kind: str
    port: int = 0
    process: Process | None = None


def _in_service(service: _Service, runners: Collection[int]) -> dict[str, list[int]]:
    """Return the ids of a service's processes that may be killed now, by kind."""
    if service.process is None:
        return {}
    parent = service.process.pid
    if service.kind != "worker":
        return {service.kind: [parent]}
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(parent).children():
            busy = [each.pid for each in child.children(recursive=True) if each.pid in runners]
            if len(busy) >= _BUSY_SLOTS:
                return {
                    "worker parent": [parent],
                    "worker child": [child.pid],
                    "model process": busy,
                }
    return {}


class Cluster:
    """Stands in for a supervisor, but restarts only what it killed: any other death stays."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        ports = [free_port(), free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self._services = [_Service("redis"), _Service("worker"), _Service("worker")]
        self._services += [_Service("web", port) for port in ports]
        self._restarts: list[asyncio.Task[None]] = []
        self._spawning = threading.Lock()
        self._start(self._services[0])
        stack.migrate()
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._start, self._services[1:]))

    def kill(self, kind: str, runners: Collection[int], random: Random) -> bool:
        """SIGKILL one process of this kind that is in service. False if there is none just now.

        A worker is in service while several of its model processes are among `runners`. Only the
        one process is signalled: replacing a child, and ending an orphan, are batchline's own work.
        """
        victims = [
            (service, pid)
            for service in self._services
            if kind in _KINDS_OF[service.kind]
            for pid in _in_service(service, runners).get(kind, ())
        ]
        if not victims:
            return False
        service, pid = random.choice(victims)
        try:
            psutil.Process(pid).kill()
        except psutil.NoSuchProcess:
            return False
        if kind not in ("worker child", "model process"):
            assert service.process
            service.process.wait()
            service.process = None
            self._restarts.append(asyncio.create_task(self._restart(service, random.random())))
        return True

    async def whole(self) -> list[str]:
        """Wait for the restarts, and name the services that ended without being killed."""
        await asyncio.gather(*self._restarts)
        return [each.kind for each in self._services if not (each.process and each.process.alive)]

    async def _restart(self, service: _Service, after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        redis = self._services[0]
        for _ in range(_START_TRIES):
            before = redis.process
            try:
                return await asyncio.to_thread(self._start, service)
            except AssertionError:
                # `serve` and `worker` refuse to start without Redis. No other excuse counts.
                if service is redis or (before and before is redis.process):
                    raise

    def _start(self, service: _Service) -> None:
        """Return once it is in service. Several threads may be here."""
        stack = self._stack
        with self._spawning:
            if service.kind == "redis":
                service.process = stack.start_redis()
                return
            web = service.kind == "web"
            process = stack.start("serve", "--port", service.port) if web else stack.start_worker()
        if web:
            url = f"http://127.0.0.1:{service.port}"
            process.wait_until(lambda: stack.status_of("/healthz", url) == 200, "it answers")
        else:
            process.wait_until(lambda: "worker ready" in process.log, "it takes work")
        service.process = process
