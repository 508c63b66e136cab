"""Starts the Celery worker that serves one device of one pool."""

import os
import socket
import sys

from django.db import connections

from batchline.celery import app, broker_settings
from batchline.core.errors import BatchlineError
from batchline.core.system.startup import importing
from batchline.store.queue import messages
from inference.upgrades.compatibility import announced, release
from registry.redis_client import pool_url
from workers.tasks import newer_entry


def run_worker(device: str, pool: str) -> None:
    """Run until SIGTERM or SIGINT, then finish the current batch."""
    # Imported before the fork, so that a replacement child starts at once and shares the pages.
    with importing():
        import workers.supervision.process  # noqa: F401

    connections.close_all()
    app.conf.update(broker_settings(pool_url(pool)), batchline_device=device, batchline_pool=pool)
    worker = app.Worker(
        hostname=f"batchline-{os.getpid()}@{socket.gethostname()}",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    with announced("worker"):
        worker.start()
    if newer := newer_entry():
        raise BatchlineError(
            f"a queued entry has format {newer}, and this release, {release()}, reads up to "
            f"{messages.FORMAT}; it is back in its queue; install the web processes' release here"
        )
    sys.exit(worker.exitcode)
