"""Counts the bytes that jobs store, and keeps each team's within its cap.

A key with no team has a cap of its own for the models that have none. Evaluations' jobs have no
cap, so that a full store holds up no release.
"""

import os
from collections.abc import Iterator
from typing import IO

from django.conf import settings
from django.db import transaction
from django.db.models import F, QuerySet, Sum

from batchline.core.errors import Conflict
from inference.jobs import files
from inference.models import Job
from inference.usage.accounts import Accounts
from registry.models import Installation, Team


def cap_of(team: str) -> int | None:
    """Return the bytes that a team's jobs may store, or with "" those of a key that has no team."""
    caps: dict[str, int] = settings.BATCHLINE_MAX_JOB_STORAGE_BYTES
    return caps.get(team, caps.get(""))


def job_bytes() -> Iterator[tuple[str, str, int]]:
    """Yield each key and model that have jobs, with the bytes that those store."""
    jobs = Job.objects.exclude(owner=Job.EVALUATIONS).filter(stored_bytes__gt=0)
    yield from jobs.values_list("owner", "model_name").annotate(Sum("stored_bytes")).order_by()


def check_room(job: Job, more: int) -> None:
    """Raise Conflict if the cap does not let this job store `more` bytes.

    In a transaction, the answer holds until that ends.
    """
    if not settings.BATCHLINE_MAX_JOB_STORAGE_BYTES or job.is_evaluation or more <= 0:
        return
    with transaction.atomic():
        Installation.lock()
        accounts = Accounts()
        own = accounts.of(job.owner, job.model_name)
        team = Team.objects.filter(pk=own.team).first()
        if (cap := cap_of(team.name if team else "")) is None:
            return
        held = [(accounts.of(key, model), size) for key, model, size in job_bytes()]
    stored = sum(size for each, size in held if (each.team == own.team if team else each == own))
    if stored + more > cap:
        whose = f"the team {team}" if team else "this key" if own.key else "the admin and the CLI"
        raise Conflict(
            f"the jobs of {whose} store {stored:,} bytes, and {more:,} more would pass the cap of "
            f"{cap:,} (BATCHLINE_MAX_JOB_STORAGE_BYTES); delete some jobs, and try again"
        )


def save_counted(job: Job, mine: QuerySet[Job], name: str, file: IO[bytes]) -> None:
    """Store a file of a running job, or raise Conflict. `mine` finds the job while it is leased."""
    size = file.seek(0, os.SEEK_END)
    files.save(job.uid, name, file)
    try:
        with transaction.atomic():
            check_room(job, size)
            mine.update(stored_bytes=F("stored_bytes") + size)
    except Conflict:
        files.delete(job.uid, [name])
        raise


def measure_uncounted() -> None:
    """Measure the jobs that were stored without a count of their bytes."""
    uncounted = Job.objects.filter(stored_bytes=None)
    for uid in uncounted.values_list("uid", flat=True):
        uncounted.filter(uid=uid).update(stored_bytes=sum(files.sizes(uid).values()))
