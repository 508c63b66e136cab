"""Processes and migrations among those of other releases, on a real Redis and database."""

import os
import signal
import threading

import msgspec
import pytest
from django.apps import apps
from django.core.management.sql import emit_post_migrate_signal, emit_pre_migrate_signal
from django.db import migrations

from batchline.core.errors import BatchlineError
from batchline.store import announcements, keys
from batchline.store.announcements import Announcement, Spoken
from inference.models import WrittenFormat
from inference.models.job import JOB_FORMAT
from inference.observability import health
from inference.upgrades import compatibility
from inference.upgrades.compatibility import announced, check_formats, release
from inference.upgrades.formats import spoken_formats
from tests.support.processes import wait_until
from workers.runtimes.tabular.converted import conversion

pytestmark = pytest.mark.django_db

JOBS = "inference_job"


@pytest.fixture
def other(redis_client, monkeypatch):
    """Announces a worker of the release 9.9, which differs in the given formats."""
    # Closing it would end the test's transaction.
    monkeypatch.setattr(compatibility.connection, "close", lambda: None)

    def announce(formats):
        found = Announcement("1", "worker", "gpu-7", 42, "9.9", spoken_formats() | formats)
        announcements.announce(redis_client, found)
        return found

    return announce


def plan(operation):
    migration = migrations.Migration("9000_later", "registry")
    migration.operations = [operation]
    return {"plan": [(migration, False)], "apps": apps}


def test_a_process_is_announced_with_its_formats_until_it_ends(other):
    with announced("web process"):
        (own,) = health.status()["processes"]
    assert (own["role"], own["pid"], own["release"]) == ("web process", os.getpid(), release())
    assert own["formats"][JOBS] == {"reads": JOB_FORMAT, "writes": JOB_FORMAT}
    assert own["formats"]["converted tables"]["writes"] == conversion.FORMAT
    assert health.status()["processes"] == []


def test_the_announcement_of_a_killed_process_lapses(other, redis_client):
    killed = other({})
    assert compatibility.running_processes() == [killed]
    redis_client.zincrby(keys.PROCESSES, -announcements.LEASE_MS - 1, msgspec.json.encode(killed))
    assert compatibility.running_processes() == []


def test_it_starts_beside_a_release_that_only_reads_more(other):
    other({JOBS: Spoken(JOB_FORMAT + 1, JOB_FORMAT), "a later table": Spoken(5, 5)})
    check_formats()


def test_it_does_not_start_beside_a_release_that_writes_what_it_cannot_read(other):
    other({"entries and results": Spoken(2, 2)})
    told = r"pid 42 on gpu-7\) writes `entries and results` in format 2.*install 9.9 here"
    with pytest.raises(BatchlineError, match=told):
        check_formats()


def test_it_neither_starts_nor_migrates_beside_a_release_that_could_not_read_it(other):
    older = other({JOBS: Spoken(JOB_FORMAT - 1, JOB_FORMAT - 1)})
    with pytest.raises(BatchlineError, match=r"first stop every process of 9\.9"):
        check_formats()
    with pytest.raises(BatchlineError, match=r"first stop every process of 9\.9"):
        emit_pre_migrate_signal(0, False, "default", **plan(migrations.RunPython(print)))
    announcements.withdraw(compatibility.shared_redis(), older)
    check_formats()


def test_it_does_not_start_on_what_a_later_release_has_written(other, monkeypatch):
    later = spoken_formats() | {JOBS: Spoken(JOB_FORMAT + 1, JOB_FORMAT + 1)}
    with monkeypatch.context() as patch:
        patch.setattr(compatibility, "spoken_formats", lambda: later)
        patch.setattr(compatibility, "release", lambda: "9.9")
        with announced("worker"):
            pass
    with pytest.raises(BatchlineError, match=r"install 9\.9 or later, or restore the back-up"):
        check_formats()


def test_it_starts_after_a_later_migration_unless_that_breaks_it(other):
    emit_post_migrate_signal(0, False, "default", **plan(migrations.CreateModel("Note", [])))
    check_formats()
    emit_post_migrate_signal(0, False, "default", **plan(migrations.DeleteModel("ApiKey")))
    assert WrittenFormat.objects.get(name="registry tables").number == 9000
    with pytest.raises(BatchlineError, match="`registry tables` in format 9000"):
        check_formats()


def test_a_running_process_stops_when_it_meets_a_format_that_it_cannot_read(other, monkeypatch):
    monkeypatch.setattr(compatibility, "_RENEW_SECONDS", 0.01)
    stopped = threading.Event()
    usual = signal.signal(signal.SIGTERM, lambda *_: stopped.set())

    def run():
        with announced("worker"):
            other({"heartbeats": Spoken(2, 2)})
            wait_until(stopped.is_set)

    try:
        with pytest.raises(BatchlineError, match="writes `heartbeats` in format 2"):
            run()
    finally:
        signal.signal(signal.SIGTERM, usual)
