"""Defines the drain task, and starts and stops the watchdog with the Celery worker.

No item travels through Celery. The watchdog sends the drain task to its own worker, and the engine,
running inside that task, claims items from Redis streams.
"""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from celery import signals

from batchline.celery import app
from workers.supervision.shared_state import open_shared_state
from workers.supervision.watchdog import Watchdog

if TYPE_CHECKING:
    from workers.supervision.process import WorkerProcess

_watchdogs: list[Watchdog] = []


@app.task(name="batchline.drain")
def drain(ticket: int, worker: str, device: str, pool: str, shared_state: str) -> None:
    """Run the engine for about ten seconds. The engine and its models outlive the task."""
    _process(worker, device, pool, shared_state).drain(ticket)


@cache
def _process(worker: str, device: str, pool: str, shared_state: str) -> "WorkerProcess":
    from workers.supervision.process import WorkerProcess

    return WorkerProcess(worker, device, pool, open_shared_state(Path(shared_state)))


def newer_entry() -> int:
    """Return the format of the entry for which this worker has stopped, or 0."""
    return max((watchdog.shared_state.newer_entry for watchdog in _watchdogs), default=0)


@signals.celeryd_after_setup.connect
def _listen_on_own_queue(**_: Any) -> None:
    watchdog = Watchdog(
        app.conf.get("batchline_device", "cpu"), app.conf.get("batchline_pool", "default")
    )
    app.amqp.queues.add(watchdog.queue)
    app.amqp.queues.select([watchdog.queue.name])
    _watchdogs.append(watchdog)


@signals.celeryd_after_setup.connect
def _keep_version_logs(**_: Any) -> None:
    """Add the handler in the parent, whose watchdog logs too. Each child inherits it."""
    from workers.logs.handler import copy_records_to_version_logs

    copy_records_to_version_logs()


@signals.worker_ready.connect
def _start(**_: Any) -> None:
    _watchdogs[0].start()


@signals.worker_shutting_down.connect
def _finish_the_batch(**_: Any) -> None:
    for watchdog in _watchdogs:
        watchdog.shared_state.stopping = True


@signals.worker_shutdown.connect
def _stop(**_: Any) -> None:
    for watchdog in _watchdogs:
        watchdog.stop()


@signals.setup_logging.connect
def _keep_djangos_logging(**_: Any) -> None:
    """Do nothing. Celery leaves logging alone when this signal has a receiver."""
