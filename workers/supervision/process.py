"""Sets up the child process of a worker, and runs its engine."""

import gc
import logging
import os
import signal
import time
from functools import partial

from batchline.store.connection import connect
from batchline.store.membership import Membership
from batchline.store.queue.consumer import CLAIM_BYTES, Consumer
from inference.quality.log.buffer import BUFFER
from registry.redis_client import pool_url
from workers.lifecycle.model_cache import ModelCache
from workers.lifecycle.preloading import Preloader
from workers.lifecycle.reconciler import Reconciler
from workers.logs.sender import SENDER
from workers.scheduling.engine import Engine
from workers.scheduling.slots import start_vital
from workers.supervision.shared_state import SharedState

logger = logging.getLogger(__name__)

# Between drain tasks Celery can run another task. Each new drain task idles the engine for some ms.
_SLICE_SECONDS = 10
_REAPING_SECONDS = 1


class WorkerProcess:
    """The child process's engine, model cache and reconciler. The first drain task creates it.

    Each child is a new consumer, named WORKER.LIFE, so that its claims are never confused with
    those of the child before. If the engine fails, the process exits and Celery starts another.
    """

    def __init__(self, worker: str, device: str, pool: str, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self._terminated = False
        self._parent = os.getppid()
        # The watchdog has yet to read from the deadlines what the last child was doing.
        until = time.monotonic() + _REAPING_SECONDS
        while shared_state.reaped < shared_state.life and time.monotonic() < until:
            time.sleep(0.01)
        for deadline in (*shared_state.runs, *shared_state.loads):
            deadline.at = 0
        shared_state.slots = 0
        shared_state.pid = os.getpid()
        name = f"{worker}.{shared_state.life + 1}"
        client = connect(pool_url(pool))
        model_cache = ModelCache(client, Membership(client, name), pool, device, shared_state)
        # A GPU takes several batches at once, to prepare one while it runs another.
        claim_bytes = CLAIM_BYTES * (1 if device == "cpu" else 4)
        log = partial(BUFFER.await_results, client)
        make_consumer = partial(Consumer, client, name, pool, claim_bytes, log)
        self._engine = Engine(client, make_consumer, model_cache, shared_state, self._stopping)
        self._engine.connect()
        shared_state.life += 1
        # What start-up made lives as long as the process, so the collector need not walk it again.
        gc.freeze()
        self._reconciler = Reconciler(client, name, pool, device, model_cache)
        self._reconciler.start()
        preloader = Preloader(client, worker, pool, model_cache)

        def get_ready() -> None:
            if shared_state.ready or preloader.run(self._stopping):
                shared_state.ready = True
                fields = {"worker": worker, "pool": pool, "device": device}
                logger.info("worker ready", extra=fields)

        start_vital("preloader", get_ready)

    def drain(self, ticket: int) -> None:
        """Run the engine until the time slice is over and the next drain task has been sent.

        `ticket` is this task's number. If the worker is stopping, finish the running batches, hand
        back all other claimed entries and return early.
        """
        shared_state = self._shared_state
        shared_state.answered, shared_state.draining = max(ticket, shared_state.answered), True
        until = time.monotonic() + _SLICE_SECONDS
        # A signal to the whole process group reaches this child too, in the middle of a batch.
        usual = signal.signal(signal.SIGTERM, self._terminate)
        try:
            while not self._stopping() and (
                time.monotonic() < until or shared_state.sent <= ticket
            ):
                self._engine.step()
            self._engine.pause()
            if self._stopping():
                self._reconciler.stop()
                self._engine.leave()
                BUFFER.flush()
                SENDER.flush()
        except Exception:
            # Its entries would stay claimed for as long as this process lived.
            logger.exception("replacing this process: the engine failed")
            os._exit(1)
        finally:
            shared_state.draining = False
            signal.signal(signal.SIGTERM, usual)
        if self._terminated:
            os.kill(os.getpid(), signal.SIGTERM)

    def _terminate(self, *_: object) -> None:
        self._terminated = True

    def _stopping(self) -> bool:
        state, orphaned = self._shared_state, os.getppid() != self._parent
        return bool(state.stopping or state.newer_entry or self._terminated or orphaned)
