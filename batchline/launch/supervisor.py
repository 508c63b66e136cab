"""Keeps child processes running, and stops them in an order that lets work finish."""

import logging
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from batchline.core.errors import BatchlineError
from batchline.launch.reaper import Reaper

logger = logging.getLogger(__name__)

# -P, since a user's own inference.py in the working folder would hide the app of that name.
PYTHON = (sys.executable, "-P", "-m")
_TICK_SECONDS = 0.05
# A service that ends this soon after its start is restarted with a growing delay, up to this long.
_STABLE_SECONDS = 3.0


@dataclass(frozen=True)
class Service:
    """Describes a process to keep running: how it is started, repaired and stopped."""

    name: str
    arguments: Sequence[str]
    # Services of a lower stage have ended before this one is asked to.
    stop_stage: int
    # How long it has between SIGTERM and SIGKILL.
    stop_seconds: float
    # Stays open through restarts, so that callers wait instead of being refused.
    listener: socket.socket | None = None
    log_hint: str = "its reason is above"
    # Called when it has failed. True if the cause is gone, so that another start may succeed.
    repair: Callable[[], bool] = lambda: False


@dataclass
class _SupervisedProcess:
    service: Service
    process: subprocess.Popen[bytes] | None
    # When it started, or when it is to start.
    start_at: float
    delay: float = 0


class _Stopped(Exception):
    pass


class Supervisor:
    """Runs services, restarts those that end, and stops them when its `with` block is left.

    SIGINT, SIGTERM and SIGHUP end the block.
    """

    def __init__(self) -> None:
        self._reaper = Reaper()
        self._children: list[_SupervisedProcess] = []
        self._signalled_at: float | None = None
        self._kill_now = False

    def __enter__(self) -> Self:
        signal.signal(signal.SIGINT, self._on_signal)
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self._on_signal)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        stopped = isinstance(error, _Stopped)
        if stopped:
            logger.info("stopping once the work in hand is done; Ctrl-C again stops at once")
        try:
            for stage in sorted({child.service.stop_stage for child in self._children}):
                self._stop_stage(stage)
        finally:
            self._reaper.close()
            # Python restores the default action while it exits, which a late Ctrl-C would meet.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return stopped

    def start(self, service: Service) -> None:
        self._children.append(_SupervisedProcess(service, self._spawn(service), time.monotonic()))

    def start_once(self, arguments: Sequence[str], fd: int) -> subprocess.Popen[bytes]:
        """Start a process that is not restarted, and is killed if it outlasts the services."""
        return self._reaper.start(arguments, pass_fds=[fd])

    def wait_for_start(self, started: Callable[[], object]) -> None:
        """Supervise until `started()` is true.

        Raise an error if a service exits with a failure meanwhile, since it would only fail again.
        """
        while not started():
            self._tick(starting=True)

    def run(self) -> None:
        """Restart whatever ends, until a signal comes."""
        while True:
            self._tick()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
        # A launcher such as `uv run` may repeat the signal that this process also got itself.
        elif number == signal.SIGINT and time.monotonic() > self._signalled_at + 0.5:
            self._kill_now = True

    def _tick(self, starting: bool = False) -> None:
        if self._signalled_at is not None:
            raise _Stopped
        self._restart_ended(starting)
        time.sleep(_TICK_SECONDS)

    def _restart_ended(self, starting: bool = False) -> None:
        now = time.monotonic()
        for child in self._children:
            service = child.service
            if child.process and (status := child.process.poll()) is not None:
                self._reaper.kill(child.process)
                if status > 0 and not service.repair() and starting:
                    raise BatchlineError(f"{service.name} could not start; {service.log_hint}")
                stable = now - child.start_at > _STABLE_SECONDS
                child.delay = 0 if stable else min(2 * child.delay or 0.2, _STABLE_SECONDS)
                child.process, child.start_at = None, now + child.delay
                how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                logger.warning("%s %s; starting it again", service.name, how)
            if child.process is None and now >= child.start_at:
                child.process, child.start_at = self._spawn(service), now

    def _spawn(self, service: Service) -> subprocess.Popen[bytes]:
        fds = [service.listener.fileno()] if service.listener else []
        return self._reaper.start(service.arguments, pass_fds=fds)

    def _stop_stage(self, stage: int) -> None:
        leaving = [c for c in self._children if c.service.stop_stage == stage]
        self._children = [c for c in self._children if c.service.stop_stage != stage]
        running = [(c.service, c.process) for c in leaving if c.process]
        for child in leaving:
            # Otherwise new connections would wait on this copy, which nobody accepts from.
            if child.service.listener:
                child.service.listener.close()
        for _, process in running:
            # Not to its group: Celery's child would die in the middle of a batch.
            process.terminate()
        asked_at = time.monotonic()
        for service, process in running:
            while process.poll() is None and not self._kill_now:
                if time.monotonic() > asked_at + service.stop_seconds:
                    logger.warning("%s is slow to stop; killing it", service.name)
                    break
                # What is being finished needs the later stages alive.
                self._restart_ended()
                time.sleep(_TICK_SECONDS)
            self._reaper.kill(process)


def supervise(services: Sequence[Service]) -> None:
    """Keep the services running until a signal comes."""
    with Supervisor() as supervisor:
        for service in services:
            supervisor.start(service)
        supervisor.run()
