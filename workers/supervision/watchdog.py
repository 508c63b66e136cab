"""Watches, from a worker's parent process, the child that runs the engine.

A thread in the child could not do this, since a hung model in it can stop the whole process.
"""

import logging
import math
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from kombu import Exchange, Queue
from kombu.exceptions import OperationalError

from batchline.celery import app
from batchline.core.system.machine import memory_limits
from batchline.store import membership as store
from batchline.store.connection import REDIS_ERRORS, connect
from batchline.store.sweeper import INTERVAL_SECONDS, Sweeper
from registry.redis_client import pool_url
from workers.memory.host import memory_id
from workers.supervision.shared_state import create_shared_state

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# The drain task is lost if Redis loses its data or the child dies, so it is sent again.
_RESEND_SECONDS = 1.0


class Watchdog:
    """Keeps a worker's child process busy, and cleans up when it hangs or dies.

    It sends the drain tasks, renews the child's lease, kills a child that passes a deadline, and
    hands a dead child's entries back to their queues. Celery then starts the next child.
    """

    def __init__(self, device: str, pool: str) -> None:
        self.id = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        name = f"worker.{self.id}"
        # Without an expiry, a killed worker would leave its keys in Redis forever.
        self.queue = Queue(name, Exchange(name), name, expires=600)
        self.shared_state, path = create_shared_state()
        self._identity = {
            "worker": self.id,
            "device": device,
            "pool": pool,
            "shared_state": str(path),
        }
        self._redis = connect(pool_url(pool))
        self._sweeper = Sweeper(self._redis)
        self._memory_id = memory_id(memory_limits())
        self._life = 0
        self._child: psutil.Process | None = None
        self._dead: list[tuple[store.Membership, list[str]]] = []
        self._sent_at = self._renewed_at = self._drained_at = -math.inf
        self._reported_work = False
        self._ended = threading.Event()

    def start(self) -> None:
        """Start the two threads that do the watchdog's work until `stop` is called."""
        # Sending a task can wait on the broker for seconds, which must not cost the lease.
        for steps in ((self._watch_child, self._reap_child, self._renew), (self._send_drain_task,)):
            threading.Thread(target=self._repeat, args=steps, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._ended.set()

    def _repeat(self, *steps: Callable[[], None]) -> None:
        while not self._ended.wait(_TICK_SECONDS):
            try:
                for step in steps:
                    step()
            except (*REDIS_ERRORS, OperationalError) as error:
                logger.debug("Redis failed: %s", error)
            except Exception:
                logger.exception("the watchdog failed a step")

    def _membership(self) -> store.Membership:
        return store.Membership(self._redis, f"{self.id}.{self._life}")

    def _watch_child(self) -> None:
        """Notice a dead child or a new one, and kill a child that has passed a deadline."""
        shared_state, now = self.shared_state, time.monotonic()
        if shared_state.newer_entry and not shared_state.stopping:
            shared_state.stopping = True
            os.kill(os.getpid(), signal.SIGTERM)
        deadlines = [
            (limit, deadline.uid.decode(), at)
            for limit, each in (
                ("load_timeout_ms", shared_state.loads),
                ("run_timeout_ms", shared_state.runs[: shared_state.slots]),
            )
            for deadline in each
            if (at := deadline.at)
        ]
        overdue = [(limit, uid) for limit, uid, at in deadlines if at < now]
        if self._child and (shared_state.life != self._life or not _alive(self._child)):
            blamed = [uid for _, uid in overdue] or [uid for _, uid, _ in deadlines]
            self._dead.append((self._membership(), blamed))
            self._child = None
            if shared_state.life == self._life:
                shared_state.draining = False
            self._sent_at = -math.inf
        elif self._child and overdue:
            limit, uid = overdue[0]
            logger.warning(
                "a model passed its %s; replacing its process", limit, extra={"uid": uid}
            )
            with suppress(psutil.NoSuchProcess):
                self._child.send_signal(signal.SIGKILL)
        if shared_state.life != self._life:
            self._life = shared_state.life
            try:
                self._child = psutil.Process(shared_state.pid)
            except psutil.NoSuchProcess:
                shared_state.draining = False
                self._dead.append((self._membership(), []))

    def _reap_child(self) -> None:
        """Hand back dead children's entries, and isolate the versions that may be to blame.

        Those are the ones that were overdue or, if none was, being loaded or run in the child's own
        process. A child stays in the list until Redis has been told, so an outage only delays this.
        """
        while self._dead:
            membership, blamed = self._dead[0]
            for uid in blamed:
                store.isolate(self._redis, uid)
            membership.leave(died=True, blamed=blamed)
            self._dead.pop(0)
            self.shared_state.reaped = self._life - (self._child is not None)

    def _renew(self) -> None:
        """Renew the child's lease with a heartbeat, and sweep up after other workers that died."""
        now = time.monotonic()
        if self.shared_state.draining:
            self._drained_at = now
        takes_work = now - self._drained_at < 2 and not self.shared_state.stopping
        takes_work &= self._child is not None
        if now - self._renewed_at < INTERVAL_SECONDS and takes_work == self._reported_work:
            return
        self._renewed_at, self._reported_work = now, takes_work
        if self._child:
            self._membership().renew(self._report(self._child, takes_work))
        self._sweeper.sweep()

    def _report(self, child: psutil.Process, takes_work: bool) -> store.WorkerReport:
        use = self.shared_state.memory
        memory = use.models_bytes
        with suppress(psutil.NoSuchProcess):
            memory += child.memory_info().rss
        return store.WorkerReport(
            self.id,
            socket.gethostname(),
            os.getpid(),
            self._identity["pool"],
            self._identity["device"],
            memory,
            takes_work,
            memory_id=self._memory_id,
            gpu_id=use.gpu_id.decode(),
            gpu_used_bytes=use.gpu_used_bytes if use.gpu_id and use.gpu_used_bytes >= 0 else None,
            gpu_total_bytes=use.gpu_total_bytes or None,
            ready=self.shared_state.ready,
        )

    def _send_drain_task(self) -> None:
        """Keep one drain task waiting behind the one that runs, and resend it if it seems lost."""
        shared_state = self.shared_state
        lost = not shared_state.draining and time.monotonic() - self._sent_at > _RESEND_SECONDS
        if not shared_state.stopping and (shared_state.answered >= shared_state.sent or lost):
            self._sent_at = time.monotonic()
            arguments = {"ticket": shared_state.sent + 1, **self._identity}
            app.send_task("batchline.drain", kwargs=arguments, queue=self.queue.name)
            shared_state.sent += 1


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
