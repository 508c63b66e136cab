"""One life of the child process that runs a worker's models."""

import gc
import logging
import os
import signal
import time

from django.conf import settings

from batchline.store.queue.consumer import CLAIM_BYTES, Claims
from batchline.store.connection import connect
from batchline.store.membership import Membership
from workers.supervision.shared_state import Board
from workers.scheduling.engine import Engine
from workers.execution.executor import BrokenProcess
from workers.lifecycle.reconciler import Registrar
from workers.lifecycle.model_cache import Shelf

logger = logging.getLogger(__name__)

# Between slices Celery can run another task. Each change of slice idles the engine for some ms.
_SLICE_SECONDS = 10


class WorkerProcess:
    def __init__(self, worker: str, device: str, pool: str, board: Board) -> None:
        self._board = board
        self._terminated = False
        self._parent = os.getppid()
        board.run_deadline = board.aside.run_deadline = 0
        for slot in board.loads:
            slot.deadline = 0
        board.pid = os.getpid()
        consumer = f"{worker}.{board.life + 1}"
        client = connect(settings.BATCHLINE_REDIS_URL)
        shelf = Shelf(client, Membership(client, consumer), pool, device, board)
        # A GPU takes several batches at once, to prepare one while it runs another.
        claims = Claims(client, consumer, pool, CLAIM_BYTES * (1 if device == "cpu" else 4))
        self._engine = Engine(client, claims, shelf, board, self._stopping)
        self._engine.connect()
        board.life += 1
        # What start-up made lives as long as the process, so the collector need not walk it again.
        gc.freeze()
        self._registrar = Registrar(client, consumer, pool, device, shelf)
        self._registrar.start()
        logger.info("worker ready", extra={"worker": worker, "pool": pool, "device": device})

    def drain(self, ticket: int) -> None:
        """Work until the slice is over and the next doorbell is waiting, or until told to stop."""
        board = self._board
        board.answered, board.draining = max(ticket, board.answered), True
        until = time.monotonic() + _SLICE_SECONDS
        # A signal to the whole process group reaches this child too, in the middle of a batch.
        usual = signal.signal(signal.SIGTERM, self._terminate)
        try:
            while not self._stopping() and (time.monotonic() < until or board.rung <= ticket):
                self._engine.step()
            self._engine.pause()
            if self._stopping():
                self._registrar.stop()
                self._engine.leave()
        except BrokenProcess as error:
            logger.error("replacing this process: %s", error)
            os._exit(1)
        except Exception:
            # Entries in hand would stay claimed for as long as this process lived.
            logger.exception("replacing this process: the engine failed")
            os._exit(1)
        finally:
            board.draining = False
            signal.signal(signal.SIGTERM, usual)
        if self._terminated:
            os.kill(os.getpid(), signal.SIGTERM)

    def _terminate(self, *_: object) -> None:
        self._terminated = True

    def _stopping(self) -> bool:
        return self._board.stopping or self._terminated or os.getppid() != self._parent
