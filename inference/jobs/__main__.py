"""Runs a feeder process, which takes waiting jobs one at a time.

A web process starts it, with the name under which it takes leases.
"""

import gc
import logging
import os
import signal
import sys
import threading
import time

import django
from django.db import DatabaseError, InterfaceError, connection

_LOOK_SECONDS = 0.1
_IDLE_SECONDS = 30
# Live requests come first, but a feeder that starved would leave the workers idle.
_NICENESS = 5


def main(name: str) -> None:
    """Run jobs until none has come for `_IDLE_SECONDS`, or until the parent process exits."""
    # The web process handles Ctrl-C. This process exits when that one does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    django.setup()
    from inference.jobs.feeder import feed
    from inference.jobs.feeders import release_jobs, take_job
    from inference.jobs.sender import JobSender

    def follow_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        try:
            release_jobs(name)
        finally:
            os._exit(0)

    # Otherwise the garbage collector would walk every module for each few hundred rows.
    gc.freeze()
    gc.set_threshold(20_000)
    os.nice(_NICENESS)
    threading.Thread(target=follow_parent, daemon=True).start()
    sender = JobSender()
    busy_at = time.monotonic()
    while time.monotonic() - busy_at < _IDLE_SECONDS:
        try:
            if job := take_job(name):
                feed(job, sender)
                busy_at = time.monotonic()
                continue
        except (DatabaseError, InterfaceError) as error:
            logging.getLogger("inference.jobs").debug("the database failed: %s", error)
            connection.close()
        time.sleep(_LOOK_SECONDS)
    sender.close()


if __name__ == "__main__":
    main(sys.argv[1])
