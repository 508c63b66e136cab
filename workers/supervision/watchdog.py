"""What a worker's parent process does for the child that runs the models.

It keeps a drain task coming, renews the child's lease, kills a child that is overdue, and hands
back a dead child's items. A thread in the child could do none of this under a hung model.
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
from django.conf import settings
from kombu import Exchange, Queue
from kombu.exceptions import OperationalError

from batchline.celery import app
from batchline.store import membership as store
from batchline.store.connection import REDIS_ERRORS, connect
from batchline.store.sweeper import INTERVAL_SECONDS, Sweeper
from workers.supervision.shared_state import create_shared_state

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# A doorbell can be lost, with Redis's data or with a dying child.
_RESEND_SECONDS = 1.0


class Watchdog:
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
        self._redis = connect(settings.BATCHLINE_REDIS_URL)
        self._sweeper = Sweeper(self._redis)
        self._life = 0
        self._child: psutil.Process | None = None
        self._dead: list[tuple[store.Membership, list[str]]] = []
        self._sent_at = self._renewed_at = self._drained_at = -math.inf
        self._reported_work = False
        self._ended = threading.Event()

    def start(self) -> None:
        # Ringing can wait on the broker for seconds, which must not cost the lease.
        for steps in ((self._watch_child, self._reap_child, self._renew), (self._send_drain_task,)):
            threading.Thread(target=self._repeat, args=steps, name="warden", daemon=True).start()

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
                logger.exception("the warden failed a step")

    def _membership(self) -> store.Membership:
        return store.Membership(self._redis, f"{self.id}.{self._life}")

    def _watch_child(self) -> None:
        shared_state = self.shared_state
        if self._child and (shared_state.life != self._life or not _alive(self._child)):
            loading = [slot.uid.decode() for slot in shared_state.loads if slot.deadline]
            self._dead.append((self._membership(), loading))
            self._child = None
            if shared_state.life == self._life:
                shared_state.draining = False
            self._sent_at = -math.inf
        if shared_state.life != self._life:
            self._life = shared_state.life
            try:
                self._child = psutil.Process(shared_state.pid)
            except psutil.NoSuchProcess:
                shared_state.draining = False
                self._dead.append((self._membership(), []))
        deadlines = {slot.deadline: "load_timeout_ms" for slot in shared_state.loads}
        deadlines[shared_state.run_deadline] = deadlines[shared_state.shadow.run_deadline] = (
            "run_timeout_ms"
        )
        for deadline, limit in deadlines.items():
            if self._child and 0 < deadline < time.monotonic():
                logger.warning("a model passed its %s; replacing its process", limit)
                with suppress(psutil.NoSuchProcess):
                    self._child.send_signal(signal.SIGKILL)

    def _reap_child(self) -> None:
        while self._dead:
            membership, loading = self._dead[0]
            for uid in loading:
                store.record_load_death(self._redis, uid)
            membership.leave(died=True)
            self._dead.pop(0)

    def _renew(self) -> None:
        now = time.monotonic()
        if self.shared_state.draining:
            self._drained_at = now
        takes_work = now - self._drained_at < 2 and not self.shared_state.stopping
        takes_work &= self._child is not None
        if now - self._renewed_at < INTERVAL_SECONDS and takes_work == self._reported_work:
            return
        self._renewed_at, self._reported_work = now, takes_work
        if self._child:
            memory = 0
            with suppress(psutil.NoSuchProcess):
                memory = self._child.memory_info().rss
            pool, device = self._identity["pool"], self._identity["device"]
            host, pid = socket.gethostname(), os.getpid()
            report = store.WorkerReport(self.id, host, pid, pool, device, memory, takes_work)
            self._membership().renew(report)
        self._sweeper.sweep()

    def _send_drain_task(self) -> None:
        """Keep one drain task waiting behind the one that runs."""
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
