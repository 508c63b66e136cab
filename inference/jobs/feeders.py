"""Starts a web process's feeders, and manages their leases on jobs.

A feeder is a child process, so that parsing a file never slows live requests.
"""

import logging
import secrets
import subprocess
import sys

from django.conf import settings
from django.db.models import F, QuerySet
from django.utils import timezone

from batchline.core.errors import BatchlineError
from inference.jobs import lifecycle
from inference.models import Job

logger = logging.getLogger(__name__)

# The name of a feeder that takes only evaluations starts with this.
_SPARE = "spare-"
_MAX_CRASHES = 3
_CRASHED = BatchlineError(
    f"the process that reads the file died {_MAX_CRASHES} times at the same place; "
    "the file may be damaged, or need more memory than the web server's machine has"
)


def waiting_jobs(feeder: str) -> QuerySet[Job]:
    """Return the open jobs that this feeder may take: those on which none has a current lease."""
    jobs = Job.objects.filter(status__in=Job.OPEN, leased_until__lte=timezone.now())
    return jobs.filter(owner=Job.EVALUATIONS) if feeder.startswith(_SPARE) else jobs


def leased_by(feeder: str) -> QuerySet[Job]:
    """Return the open jobs whose lease this feeder took last."""
    return Job.objects.filter(status__in=Job.OPEN, lease_owner=feeder)


def take_job(feeder: str) -> Job | None:
    """Lease a waiting job and return it, or None.

    The key with the fewest running jobs goes first, and among its jobs the oldest.
    """
    waiting = list(waiting_jobs(feeder).order_by("pk").values_list("pk", "owner"))
    if not waiting:
        return None
    fed = Job.objects.filter(status__in=Job.OPEN, leased_until__gt=timezone.now())
    busy = list(fed.values_list("owner", flat=True))
    for pk, _ in sorted(waiting, key=lambda job: busy.count(job[1])):
        until = timezone.now() + Job.LEASE
        if waiting_jobs(feeder).filter(pk=pk).update(lease_owner=feeder, leased_until=until):
            return leased_by(feeder).filter(pk=pk).first()
    return None


def release_jobs(feeder: str) -> None:
    """Give up a feeder's leases, so that another feeder can take its jobs immediately."""
    leased_by(feeder).update(lease_owner="", leased_until=timezone.now())


class Feeders:
    """The feeder processes of one web process, up to BATCHLINE_JOBS_AT_ONCE of them and a spare.

    A feeder runs one job at a time. It exits when it has long been idle, or when its parent exits.
    The spare takes only evaluations, so that a release does not wait for hours behind other jobs.
    """

    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def tend(self) -> None:
        """Reap the feeders that have exited, and start one if a job waits and all are busy."""
        for name, child in list(self._children.items()):
            if child.poll() is not None:
                child.communicate()
                del self._children[name]
                if child.returncode:
                    logger.warning("a feeder of jobs died with the status %s", child.returncode)
                    record_crash(name)
        usual = [name for name in self._children if not name.startswith(_SPARE)]
        is_full = len(usual) >= settings.BATCHLINE_JOBS_AT_ONCE
        new = (_SPARE if is_full else "") + secrets.token_hex(8)
        if len(self._children) > settings.BATCHLINE_JOBS_AT_ONCE or not waiting_jobs(new).exists():
            return
        # One that is idle, or still starting, will take the job.
        if all(leased_by(name).filter(leased_until__gt=timezone.now()) for name in usual):
            command = [sys.executable, "-P", "-m", "inference.jobs", new]
            self._children[new] = subprocess.Popen(command, stdin=subprocess.PIPE)


def record_crash(feeder: str) -> None:
    """Count a feeder's death against its job, and release the job or, if it recurs, fail it."""
    leased = leased_by(feeder)
    leased.update(crashes=F("crashes") + 1)
    lifecycle.fail(leased.filter(crashes__gte=_MAX_CRASHES), _CRASHED)
    release_jobs(feeder)
