"""Runs the control loop: short steps that every web process repeats, each in its own thread.

Any number of processes run the same step at once, so a step takes a lease on, or compares and sets,
whatever it changes. A step returns True to be run again without a pause.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection

from batchline.store.connection import REDIS_ERRORS
from inference.jobs import lifecycle
from inference.jobs.feeders import Feeders
from inference.observability import backlog, traffic
from inference.quality.drift import monitor as drift
from inference.quality.evaluation import lifecycle as evaluations
from inference.quality.feedback import child as feedback
from inference.quality.log import upkeep as log_upkeep
from inference.quality.requirements.enforcement import Enforcer
from inference.serving.callbacks import tell_ended
from inference.usage import recording as usage
from registry import deliveries
from registry.changes import follow_pools
from registry.deliveries.sender import DeliverySender

logger = logging.getLogger(__name__)

Step = Callable[[], bool | None]

# Each step, with the seconds between its runs.
STEPS: dict[Step, float] = {
    tell_ended: 0.25,
    follow_pools: 2 if settings.BATCHLINE_POOL_REDIS_URLS else 60,
    DeliverySender().deliver: 0.5,
    deliveries.prune: 600,
    Feeders().tend: 0.4,
    lifecycle.prune: min(settings.BATCHLINE_JOB_TTL_SECONDS, 600),
    evaluations.clean_up: 60,
    Enforcer().tend: 0.3,
    traffic.record: 1,
    usage.record: 30,
    usage.prune: 3600,
    backlog.time_wakings: 5,
    drift.check_next: 1,
    drift.prune: 3600,
    feedback.tend: 1,
    feedback.prune: 600,
    log_upkeep.tend: 5,
    log_upkeep.repair: 600,
}


@contextmanager
def running() -> Iterator[None]:
    """Repeat every step in the background until the block ends."""
    stopped = threading.Event()
    for step, seconds in STEPS.items():
        threading.Thread(target=_repeat, args=[step, seconds, stopped], daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def _repeat(step: Step, seconds: float, stopped: threading.Event) -> None:
    more = False
    while not stopped.wait(0 if more else seconds):
        more = False
        try:
            more = bool(step())
        except (DatabaseError, InterfaceError, *REDIS_ERRORS) as error:
            logger.debug("%s must wait: %s", step.__qualname__, error)
            connection.close()
        except Exception:
            logger.exception("%s failed", step.__qualname__)
