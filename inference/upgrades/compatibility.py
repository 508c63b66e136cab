"""Keeps a process from working beside a release, or on data, whose formats it cannot share.

The newcomer gives way: a process or a migration that would break those that run does not start.
"""

import logging
import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

from django.conf import settings
from django.db import connection
from django.db.migrations import Migration

from batchline.core.errors import BatchlineError
from batchline.store import announcements
from batchline.store.announcements import Announcement
from batchline.store.connection import REDIS_ERRORS, connect
from inference.models import WrittenFormat
from inference.upgrades import tables
from inference.upgrades.formats import spoken_formats
from registry.redis_client import shared_redis

logger = logging.getLogger(__name__)

Plan = Sequence[tuple[Migration, bool]]

_RENEW_SECONDS = 2


def release() -> str:
    return version("batchline")


def check_formats() -> None:
    """Raise an error that says what to do, unless this release may start to work."""
    formats = spoken_formats()
    for written in WrittenFormat.objects.filter(name__in=formats).order_by("name"):
        if written.number > (reads := formats[written.name].reads):
            raise BatchlineError(
                f"batchline {written.release} has written `{written.name}` in format "
                f"{written.number}, and this release, {release()}, reads up to {reads}; install "
                f"{written.release} or later, or restore the back-up from before that upgrade"
            )
    running = running_processes()
    _check_reads(running)
    _check_is_read_by(running)


@contextmanager
def announced(role: str) -> Iterator[None]:
    """Record this process's formats, and announce it with them until the block ends.

    If another process turns out to write a format that this one does not read, as when Redis was
    away at its start, this one is sent SIGTERM, and the block then ends in an error.
    """
    # A worker forks while the thread runs, so it uses no database, and no client of the child's.
    client = connect(settings.BATCHLINE_REDIS_URL)
    host, formats = socket.gethostname(), spoken_formats()
    _record(WrittenFormat, {name: each.writes for name, each in formats.items()})
    connection.close()
    own = Announcement(secrets.token_hex(4), role, host, os.getpid(), release(), formats)
    ended = threading.Event()
    met: list[BatchlineError] = []

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            try:
                _check_reads(announcements.announce(client, own))
            except REDIS_ERRORS as error:
                logger.debug("could not announce this process: %s", error)
            except BatchlineError as error:
                if not met:
                    met.append(error)
                    logger.error("stopping: %s", error)
                    os.kill(os.getpid(), signal.SIGTERM)

    with suppress(*REDIS_ERRORS):
        announcements.announce(client, own)
    thread = threading.Thread(target=renew, name="announcer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(*REDIS_ERRORS):
            announcements.withdraw(client, own)
        if met:
            raise met[0]


def before_migrating(plan: Plan = (), **_: object) -> None:
    """Raise an error, before anything is changed, if running processes could not go on."""
    if any(not backwards for _, backwards in plan):
        _check_is_read_by(running_processes())


def after_migrating(plan: Plan = (), apps: Any = None, **_: object) -> None:
    """Record what the migrations need of a process, so that an older one no longer starts."""
    applied = [migration for migration, backwards in plan if not backwards]
    if applied:
        # The table is missing if the target was an earlier migration.
        with suppress(LookupError):
            needs = {tables.format_name(app): tables.needed(applied, app) for app in tables.APPS}
            _record(apps.get_model("inference", "WrittenFormat"), needs)


def running_processes() -> list[Announcement]:
    """Return the running processes. Without Redis, none is known: each finds out by itself."""
    try:
        return announcements.list_processes(shared_redis())
    except REDIS_ERRORS:
        return []


def _check_reads(running: Sequence[Announcement]) -> None:
    for other in running:
        for name, own in spoken_formats().items():
            if name in other.formats and (writes := other.formats[name].writes) > own.reads:
                raise BatchlineError(
                    f"{other} writes `{name}` in format {writes}, and this release, {release()}, "
                    f"reads up to {own.reads}; install {other.release} here"
                )


def _check_is_read_by(running: Sequence[Announcement]) -> None:
    for other in running:
        for name, own in spoken_formats().items():
            if name in other.formats and (reads := other.formats[name].reads) < own.writes:
                raise BatchlineError(
                    f"this release, {release()}, writes `{name}` in format {own.writes}, and "
                    f"{other} reads up to {reads}; upgrade one release at a time, or first stop "
                    f"every process of {other.release} (one that was killed counts for "
                    f"{announcements.LEASE_MS // 1000} s more)"
                )


def _record(model: Any, numbers: Mapping[str, int]) -> None:
    """Raise the recorded numbers. Nothing is written if none rises, so a full disk is no harm."""
    recorded = dict(model.objects.values_list("name", "number"))
    for name, number in numbers.items():
        # Every release reads format 1.
        if number > recorded.get(name, 1):
            fields = {"number": number, "release": release()}
            model.objects.get_or_create(name=name, defaults=fields)
            model.objects.filter(name=name, number__lt=number).update(**fields)
