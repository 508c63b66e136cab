"""The count of what jobs store, and its cap. The feeder runs in this process, with no model."""

# ruff: noqa: F401

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from batchline.core.data.items import Block, Items
from inference.jobs import feeder, files, lifecycle
from inference.models import Job
from registry.teams.teams import create_team
from tests.inference.jobs.test_rules import caller, post, version

ROWS = b"x\n" + b"1\n" * 499


@pytest.fixture
def cap(settings):
    def set_to(size, **teams):
        settings.BATCHLINE_MAX_JOB_STORAGE_BYTES = teams | ({"": size} if size else {})

    return set_to


@pytest.fixture
def run(monkeypatch):
    def send(_job, _version, items, first_row):
        blocks = [Block(block.indexes, {"y": block.tensors["x"]}) for block in items.blocks]
        (results := Future()).set_result(Items(items.count, blocks, items.errors))
        return results

    def feed():
        Job.objects.update(lease_owner="me")
        feeder.feed(Job.objects.get(), SimpleNamespace(send=send))
        return Job.objects.get()

    monkeypatch.setattr(feeder._Feeder, "_beat", lambda _: None)
    return feed


def on_disk(folder):
    return sum(file.stat().st_size for file in folder.glob("jobs/*/*"))


def test_a_teams_keys_share_its_cap_and_deleting_a_job_makes_room(cap, tmp_path):
    create_team("fraud"), create_team("search")
    cap(1500, search=2000)
    ann, bob = caller("ann", team="fraud"), caller("bob", team="fraud")
    once = {"Idempotency-Key": "first"}
    first = post(ann, ROWS, headers=once).headers["Location"]
    refused = post(bob, ROWS)
    assert (refused.status_code, on_disk(tmp_path)) == (409, 1000)
    assert "the team fraud store 1,000 bytes, and 1,000 more would pass" in refused.text
    assert post(ann, ROWS, headers=once).headers["Location"] == first
    cat = caller("cat", team="search")
    assert [post(cat, ROWS).status_code for _ in range(3)] == [202, 202, 409]
    ann.delete(first)
    assert post(bob, ROWS).status_code == 202


def test_each_key_without_a_team_has_a_cap_of_its_own(cap):
    cap(1000)
    ann, bob = caller("ann"), caller("bob")
    assert [post(each, ROWS).status_code for each in (ann, bob, ann)] == [202, 202, 409]


@pytest.mark.parametrize("last", [b"2\n", b"oops\n"])
def test_the_count_is_what_the_store_holds(run, tmp_path, last):
    post(caller(), ROWS + last)
    job = run()
    assert (job.status, job.stored_bytes) == ("done", on_disk(tmp_path))
    Job.objects.update(stored_bytes=None)
    lifecycle.prune()
    assert Job.objects.get().stored_bytes == job.stored_bytes


@pytest.mark.parametrize("at_output", [False, True])
def test_a_job_that_outgrows_the_cap_fails_and_can_go_on_later(cap, run, tmp_path, at_output):
    # A failed row makes it keep its input and its parts beside the output.
    ann, rows = caller(), ROWS + b"oops\n"
    post(ann, rows)
    whole = run()
    lifecycle.delete(whole)
    files.delete(whole.uid)
    cap(size := whole.stored_bytes - 2000 if at_output else len(rows) + 100)
    post(ann, rows)
    job = run()
    assert (job.status, job.error_code, job.parts.exists()) == ("failed", "conflict", at_output)
    assert job.stored_bytes == on_disk(tmp_path) <= size
    cap(None)
    lifecycle.retry(job)
    job = run()
    assert b"".join(files.blocks(job.uid, job.output)).count(b"\n") == 500
