"""Sets up the child process that runs a worker's models, and runs its engine."""

import gc
import logging
import os
import signal
import time

from django.conf import settings

from batchline.store.connection import connect
from batchline.store.membership import Membership
from batchline.store.queue.consumer import CLAIM_BYTES, Consumer
from workers.execution.executor import BrokenProcess
from workers.lifecycle.model_cache import ModelCache
from workers.lifecycle.reconciler import Reconciler
from workers.scheduling.engine import Engine
from workers.supervision.shared_state import SharedState

logger = logging.getLogger(__name__)

# Between drain tasks Celery can run another task. Each new drain task idles the engine for some ms.
_SLICE_SECONDS = 10


class WorkerProcess:
    """The child process's engine, model cache and reconciler. The first drain task creates it.

    Each child is a new consumer, named WORKER.LIFE, so that its claims are never confused with
    those of the child before. If the engine fails, the process exits and Celery starts another.
    """

    def __init__(self, worker: str, device: str, pool: str, shared_state: SharedState) -> None:
        self._shared_state = shared_state
        self._terminated = False
        self._parent = os.getppid()
        shared_state.run_deadline = shared_state.shadow.run_deadline = 0
        for slot in shared_state.loads:
            slot.deadline = 0
        shared_state.pid = os.getpid()
        name = f"{worker}.{shared_state.life + 1}"
        client = connect(settings.BATCHLINE_REDIS_URL)
        model_cache = ModelCache(client, Membership(client, name), pool, device, shared_state)
        # A GPU takes several batches at once, to prepare one while it runs another.
        consumer = Consumer(client, name, pool, CLAIM_BYTES * (1 if device == "cpu" else 4))
        self._engine = Engine(client, consumer, model_cache, shared_state, self._stopping)
        self._engine.connect()
        shared_state.life += 1
        # What start-up made lives as long as the process, so the collector need not walk it again.
        gc.freeze()
        self._reconciler = Reconciler(client, name, pool, device, model_cache)
        self._reconciler.start()
        logger.info("worker ready", extra={"worker": worker, "pool": pool, "device": device})

    def drain(self, ticket: int) -> None:
        """Run the engine until the time slice is over and the next drain task has been sent.

        `ticket` is this task's number. If the worker is stopping, finish the current batch, hand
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
        except BrokenProcess as error:
            logger.error("replacing this process: %s", error)
            os._exit(1)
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
        return self._shared_state.stopping or self._terminated or os.getppid() != self._parent
