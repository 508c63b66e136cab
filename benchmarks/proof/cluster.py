"""Redis, two web processes and two workers, to be killed and started again."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from random import Random

import psutil

from tests.support.processes import Process, free_port
from tests.support.stack import Stack

KINDS = ("worker child", "web", "worker parent", "redis")


@dataclass
class _Service:
    """`process` is None while the service is down or starting."""

    kind: str
    port: int = 0
    process: Process | None = None


class Cluster:
    """Stands in for a supervisor, but restarts only what it killed: any other death stays."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        ports = [free_port(), free_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in ports]
        self._services = [_Service("redis"), _Service("worker"), _Service("worker")]
        self._services += [_Service("web", port) for port in ports]
        self._restarts: list[asyncio.Task[None]] = []
        self._start(self._services[0])
        stack.migrate()
        for service in self._services[1:]:
            self._start(service)
        stack.wait_ready()

    def kill(self, kind: str, runners: Collection[int], random: Random) -> bool:
        """SIGKILL one process of this kind that is in service. False if there is none just now.

        A worker is in service once its child is among `runners`. Only the one process is
        signalled: replacing a child, and ending an orphan, are batchline's own work.
        """
        victims = []
        for service in self._services:
            if service.process and service.kind == kind.split()[0]:
                children = [c.pid for c in service.process.children() if c.pid in runners]
                if kind == "worker child":
                    victims += [(service, pid) for pid in children]
                elif children or kind != "worker parent":
                    victims.append((service, service.process.pid))
        if not victims:
            return False
        service, pid = random.choice(victims)
        try:
            psutil.Process(pid).kill()
        except psutil.NoSuchProcess:
            return False
        if kind != "worker child":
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
        await asyncio.to_thread(self._start, service)

    def _start(self, service: _Service) -> None:
        if service.kind == "redis":
            service.process = self._stack.start_redis()
        elif service.kind == "web":
            service.process = self._stack.start_web(port=service.port)
        else:
            service.process = self._stack.start_worker()
