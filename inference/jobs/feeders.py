"""A web process's feeders: its children, so that no file is parsed beside live requests."""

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

_MAX_CRASHES = 3
_CRASHED = BatchlineError(
    f"the process that reads the file died {_MAX_CRASHES} times at the same place; "
    "the file may be damaged, or need more memory than the web server's machine has"
)


def unfed() -> QuerySet[Job]:
    return Job.objects.filter(status__in=Job.OPEN, leased_until__lte=timezone.now())


def held_by(feeder: str) -> QuerySet[Job]:
    return Job.objects.filter(status__in=Job.OPEN, lease_owner=feeder)


def take_job(feeder: str) -> Job | None:
    """The oldest that waits, but first of a key that has none running."""
    waiting = list(unfed().order_by("pk").values_list("pk", "owner"))
    if not waiting:
        return None
    fed = Job.objects.filter(status__in=Job.OPEN, leased_until__gt=timezone.now())
    busy = list(fed.values_list("owner", flat=True))
    for pk, _ in sorted(waiting, key=lambda job: busy.count(job[1])):
        until = timezone.now() + Job.LEASE
        if unfed().filter(pk=pk).update(lease_owner=feeder, leased_until=until):
            return held_by(feeder).filter(pk=pk).first()
    return None


def hand_back(feeder: str) -> None:
    held_by(feeder).update(lease_owner="", leased_until=timezone.now())


class Feeders:
    """A feeder runs one job at a time. It ends when it has long been idle, or this process has."""

    def __init__(self) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def tend(self) -> None:
        for name, child in list(self._children.items()):
            if child.poll() is not None:
                child.communicate()
                del self._children[name]
                if child.returncode:
                    logger.warning("a feeder of jobs died with the status %s", child.returncode)
                    blame(name)
        if len(self._children) >= settings.BATCHLINE_JOBS_AT_ONCE or not unfed().exists():
            return
        # One that is idle, or still starting, will take the job.
        if all(held_by(name).filter(leased_until__gt=timezone.now()) for name in self._children):
            name = secrets.token_hex(8)
            command = [sys.executable, "-P", "-m", "inference.jobs", name]
            self._children[name] = subprocess.Popen(command, stdin=subprocess.PIPE)


def blame(feeder: str) -> None:
    held = held_by(feeder)
    held.update(crashes=F("crashes") + 1)
    lifecycle.fail(held.filter(crashes__gte=_MAX_CRASHES), _CRASHED)
    hand_back(feeder)
