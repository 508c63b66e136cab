"""Queues that fill, and models, lanes and keys that share a worker."""

import json
import time
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from batchline.store.queue.consumer import Consumer
from tests.support import models
from tests.support.probe import RAISES, Probe, background, finished, results
from tests.support.processes import wait_until
from workers.scheduling.yielding import LIVE_SECONDS


@pytest.fixture(scope="module")
def site(make_module_stack):
    return make_module_stack(BATCHLINE_WORKER_MAX_VERSIONS=20)


def test_a_full_queue_refuses_at_once_and_finishes_what_it_took(site):
    probe = Probe(site, "narrow", max_queued_items=4)
    probe.hold()
    calls = [background(probe.predict, value) for value in range(100, 120)]
    wait_until(lambda: sum(call.done() for call in calls) == 16, "the refusals")
    refused = [call.result() for call in calls if call.done()]
    assert {(r.status_code, r.headers["Retry-After"]) for r in refused} == {(503, "1")}
    assert probe.predict(*range(100, 105)).status_code == 413
    probe.release()
    accepted = {at + 100: c.result() for at, c in enumerate(calls) if c.result().status_code == 200}
    assert [results(response) for response in accepted.values()] == [[2 * x] for x in accepted]
    assert sorted(probe.seen[1:]) == list(accepted)


def test_one_key_cannot_fill_a_queue(site):
    probe = Probe(site, "shared", max_queued_items=20)
    probe.hold()
    statuses = [probe.post("requests", 3).status_code for _ in range(20)]
    assert statuses == [202] * 15 + [503] * 5
    assert probe.post("requests", 3, headers=site.manage_headers).status_code == 202
    probe.release()


def test_work_that_cannot_meet_its_deadline_is_refused(site):
    probe = Probe(site, "behind", seconds=0.1, max_items=1)
    location = probe.submit(*range(100, 400))
    wait_until(lambda: len(probe.seen) > 8)
    refused = probe.post("requests", 3, timeout_ms=5000)
    assert (refused.status_code, "deadline" in refused.text) == (503, True)
    site.http.delete(probe.submit(3, timeout_ms=3_000_000))
    site.http.delete(location)


def test_neither_a_busy_model_nor_a_busy_lane_starves_the_rest(site):
    busy = Probe(site, "busy", seconds=0.02, max_items=1)
    quiet = Probe(site, "quiet")
    flood = background(busy.predict, *range(1000, 1200), timeout_ms=80_000)
    wait_until(lambda: busy.seen)
    location = busy.submit(3, 4, 5)
    assert results(quiet.predict(3)) == [6]
    assert finished(site, location) == [6, 8, 10]
    assert len(busy.seen) < 200
    assert len(flood.result().json()["results"]) == 200


def test_a_worker_can_tell_whether_live_work_waits(site):
    probe = Probe(site, "watched")
    probe.hold()
    location = probe.submit(3)
    with closing(Consumer(site.redis_client(), "onlooker", "default")) as claims:
        assert not claims.live_waits()
        call = background(probe.predict, 4)
        wait_until(claims.live_waits)
        probe.release()
        assert (results(call.result()), finished(site, location)) == ([8], [6])
        assert not claims.live_waits()


def test_max_delay_waits_for_a_fuller_batch_and_an_edit_needs_no_reload(site):
    probe = Probe(site, "patient", max_items=3, max_delay_ms=10_000)
    calls = [background(probe.predict, value) for value in (3, 4, 5)]
    assert [results(call.result()) for call in calls] == [[6], [8], [10]]
    assert len(probe.calls) == 1
    edit = {"config": {"batching": {"max_items": 2, "max_delay_ms": 0}}}
    edited = site.http.patch(
        "/api/v1/models/patient/versions/1", json=edit, headers=site.manage_headers
    )
    assert edited.status_code == 200, edited.text
    wait_until(lambda: probe.predict(3, timeout_ms=3000).elapsed.total_seconds() < 2)
    probe.forget()
    probe.predict(3, 4, 5, 6)
    assert probe.calls == [[3, 4], [5, 6]]
    assert len(probe.loads) == 2


def test_a_delay_holds_up_no_other_model_and_runs_nothing_cancelled(site):
    patient = Probe(site, "more-patient", max_delay_ms=10_000)
    other = Probe(site, "impatient")
    # Soon after a live batch, background work does not wait for more.
    time.sleep(LIVE_SECONDS)
    location = patient.submit(3)
    wait_until(lambda: not site.redis_client().keys("*:ready:*"), "the worker to claim it")
    site.http.delete(location)
    assert results(other.predict(3, timeout_ms=8000)) == [6]
    assert patient.seen == []


def test_queued_items_follow_their_version_to_another_pool(site):
    probe = Probe(site, "moved")
    site.http.delete("/api/v1/models/moved/aliases/live", headers=site.manage_headers)

    def move(pool):
        path, body = "/api/v1/models/moved/versions/1", {"config": {"pool": pool}}
        site.http.patch(path, json=body, headers=site.manage_headers).raise_for_status()

    move("unserved")
    probe.name = probe.ref
    location = probe.submit(3)
    # Overdue items leave the queue even from behind one that is not.
    probe.submit(4, timeout_ms=1)
    probe.wait_queued(1)
    move("default")
    assert finished(site, location) == [6]
    assert probe.seen == [3]


def test_200_models_run_on_a_worker_that_holds_20(site, tmp_path):
    site.register("m0", models.scale_onnx(tmp_path))
    # Copies of a ready version, since registration is not what this is about.
    site.python("""
from registry.models import ModelVersion
from registry.versions.publish import add_version
first = ModelVersion.objects.get(model__name="m0")
from django.db import transaction
with transaction.atomic():
    for number in range(1, 200):
        copy = add_version(f"m{number}", first.artifact, first.config, False, "")
        copy.status, copy.inspection = "ready", first.inspection
        copy.save()
""")
    for start in range(0, 200, 50):
        calls = {n: background(site.predict, f"m{n}@1", {"x": n}) for n in range(start, start + 50)}
        assert [results(call.result()) for call in calls.values()] == [[2 * n] for n in calls]
    [worker] = site.http.get("/api/v1/status").json()["workers"]
    assert len(worker["loaded"]) == 20
    assert "m0@1" not in worker["loaded"]


def test_metrics_and_logs_cover_every_process(site):
    probe = Probe(site, "counted")
    probe.predict(3, "a")
    first = site.web
    site.start_web()
    failed = probe.predict(RAISES).json()["id"]
    finished(site, probe.submit(3, 4))

    def samples():
        families = text_string_to_metric_families(site.http.get("/metrics").text)
        return {
            (
                s.name.removeprefix("batchline_"),
                s.labels.get("outcome") or s.labels.get("lane"),
            ): s.value
            for family in families
            for s in family.samples
            if s.labels.get("model", "counted") == "counted" and "le" not in s.labels
        }

    expected = {
        ("items_total", "ok"): 3,
        ("items_total", "invalid_input"): 1,
        ("items_total", "model_error"): 1,
        ("queue_seconds_count", None): 4,
        ("compute_seconds_count", None): 3,
        ("batch_size_sum", None): 4,
        ("queue_items", "background"): 0,
        ("workers", None): 1,
    }
    wait_until(lambda: samples().items() >= expected.items(), samples)
    probe.hold()
    wait_until(lambda: samples()["queue_oldest_seconds", "background"] > 0.1)
    assert samples()["queue_items", "background"] == samples()["pool_items", None] == 1
    probe.release()
    for process in (site.web, site.worker):
        lines = [json.loads(line) for line in process.log.splitlines() if line.startswith("{")]
        assert failed in [line.get("request_id") for line in lines]
    first.terminate()
