"""Celery's entry points."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from celery import signals

from batchline.celery import app
from workers.supervision.shared_state import open_board
from workers.supervision.watchdog import Warden

if TYPE_CHECKING:
    from workers.supervision.process import WorkerProcess

_wardens: list[Warden] = []


@app.task(name="batchline.drain")
def drain(ticket: int, worker: str, device: str, pool: str, board: str) -> None:
    """Lend a slice of time to the engine, which lives as long as this process."""
    _process(worker, device, pool, board).drain(ticket)


@cache
def _process(worker: str, device: str, pool: str, board: str) -> "WorkerProcess":
    from workers.supervision.process import WorkerProcess

    return WorkerProcess(worker, device, pool, open_board(Path(board)))


@signals.celeryd_after_setup.connect
def _listen_on_own_queue(**_: Any) -> None:
    warden = Warden(
        app.conf.get("batchline_device", "cpu"), app.conf.get("batchline_pool", "default")
    )
    app.amqp.queues.add(warden.queue)
    app.amqp.queues.select([warden.queue.name])
    _wardens.append(warden)


@signals.worker_ready.connect
def _start(**_: Any) -> None:
    _wardens[0].start()


@signals.worker_shutting_down.connect
def _finish_the_batch(**_: Any) -> None:
    for warden in _wardens:
        warden.board.stopping = True


@signals.worker_shutdown.connect
def _stop(**_: Any) -> None:
    for warden in _wardens:
        warden.stop()


@signals.setup_logging.connect
def _keep_djangos_logging(**_: Any) -> None:
    """With a receiver here, Celery leaves logging alone."""
