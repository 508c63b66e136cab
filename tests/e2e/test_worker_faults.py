"""Workers that crash, hang, load slowly or are stopped, with real processes."""

import os
import signal
import threading
import time

import pytest

from batchline.store.membership import LEASE_MS
from tests.support import models
from tests.support.probe import EXITS, HANGS, HELD, Probe, background, finished, results
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def site(make_module_stack):
    return make_module_stack()


@pytest.fixture(scope="module")
def shared_probe(site):
    return Probe(site, "probe")


@pytest.fixture
def probe(site, shared_probe):
    shared_probe.forget()
    if not site.worker.alive:
        site.start_worker()
    wait_until(lambda: len(workers(site)) == 1, "one worker")
    return shared_probe


def workers(site):
    return [w for w in site.http.get("/api/v1/status").json()["workers"] if w["takes_work"]]


def second_worker(site):
    """Returns the first. `site.worker` is the new one, which takes work."""
    first = site.worker
    site.start_worker()
    wait_until(lambda: len(workers(site)) == 2, "a second worker")
    return first


def test_an_item_that_kills_its_process_fails_alone(probe):
    assert results(probe.predict(3, EXITS, 4, timeout_ms=80_000)) == [6, "worker_crashed", 8]
    assert probe.calls == [[3, EXITS, 4], [3], [EXITS], [EXITS], [4]]
    assert results(probe.predict(5)) == [10]


def test_an_item_that_hangs_its_process_fails_alone(site, probe):
    hasty = Probe(site, "hasty", run_timeout_ms=1000)
    assert finished(site, hasty.submit(HANGS, 3)) == ["worker_crashed", 6]
    assert results(probe.predict(5)) == [10]


@pytest.mark.parametrize(
    ("load", "reason"), [("os.abort()", "crashed"), ("time.sleep(999)", "load_timeout_ms")]
)
def test_a_model_that_dies_or_hangs_while_loading_fails_alone(site, probe, load, reason):
    assert results(probe.predict(3)) == [6]
    loads = probe.loads
    with pytest.raises(AssertionError, match=reason):
        Probe(site, "unloadable", load=load, load_timeout_ms=3000 if "sleep" in load else 60_000)
    assert site.predict("unloadable", {"x": 1}).status_code == 409
    assert results(probe.predict(3)) == [6]
    assert probe.loads == loads


def test_a_model_that_starts_to_die_while_loading_answers_with_errors(site, probe):
    load = 'os.path.exists(self.folder + "/broken") and os.abort()'
    fragile = Probe(site, "fragile", load=load)
    (fragile.folder / "broken").touch()
    site.worker.children()[0].kill()
    response = fragile.predict(3, timeout_ms=80_000)
    assert results(response) == ["model_error"]
    assert "could not be loaded" in response.text
    assert results(probe.predict(3)) == [6]


def test_another_worker_finishes_for_one_that_is_killed(site, probe):
    waiting = background(probe.predict, HELD, 3, timeout_ms=80_000)
    wait_until(lambda: probe.calls, "the batch to start")
    second_worker(site).kill()
    probe.release()
    assert results(waiting.result()) == [2 * HELD, 6]


def test_a_batch_that_outlasts_the_lease_runs_once_and_is_finished_on_sigterm(site, probe):
    location = probe.hold()
    started = time.monotonic()
    first = second_worker(site)
    # To the whole group, as a service manager sends it.
    os.killpg(first.pid, signal.SIGTERM)
    assert results(probe.predict(3)) == [6]
    time.sleep(max(started + LEASE_MS / 1000 + 2 - time.monotonic(), 0))
    probe.release()
    assert finished(site, location) == [2 * HELD]
    assert first.wait() == 0
    assert probe.seen == [HELD, 3]


def test_a_batch_delivered_twice_keeps_its_first_result(site, probe, tmp_path):
    predict = f"""
        if x[0] == 7 and not os.path.exists({str(tmp_path / "stalled")!r}):
            open({str(tmp_path / "stalled")!r}, "w").close()
            os.killpg(os.getpgid(os.getppid()), {int(signal.SIGSTOP)})
            # The worker's threads stop one by one.
            time.sleep(3)
        return {{"y": x * os.getppid()}}
    """
    source = models.python_model(tmp_path / "model", predict)
    site.register("pid", source, models.config("INT64"), trust_code=True)
    body = {"items": [{"inputs": {"x": 7}}]}
    location = site.http.post("/api/v1/models/pid/requests", json=body).headers["Location"]
    wait_until((tmp_path / "stalled").exists, "the first worker to stall")
    stalled, second = site.worker, site.start_worker()
    [answer] = finished(site, location)
    assert answer == 7 * second.children()[0].pid
    second.terminate()
    os.killpg(stalled.pid, signal.SIGCONT)
    site.worker = stalled
    assert results(site.predict("pid", {"x": 1}, timeout_ms=80_000)) == [stalled.children()[0].pid]
    assert finished(site, location) == [answer]
    assert site.http.get("/api/v1/status").json()["queues"] == []


def test_an_alias_moves_under_load_and_a_failed_load_changes_nothing(site, probe):
    old = Probe(site, "released")
    stop, answers = threading.Event(), []

    def call():
        while not stop.wait(0.05):
            response = old.predict(3)
            answers.append((response.status_code, response.json().get("version")))

    calling = background(call)
    load = 'os.path.exists(self.folder + "/broken") and 1 / 0; time.sleep(3)'
    slow = Probe(site, "released", load=load)
    # A new process holds neither version, so the gate has to load the new one.
    site.worker.children()[0].kill()
    (slow.folder / "broken").touch()
    refused = site.cli("alias", "set", "released", "live", "2", check=False)
    assert (refused.returncode, "ZeroDivisionError" in refused.stderr) == (1, True)
    assert old.predict(3).json()["version"] == 1
    (slow.folder / "broken").unlink()
    site.cli("alias", "set", "released", "live", "2")
    assert old.predict(3).json()["version"] == 2
    wait_until(lambda: answers[-1][1] == 2)
    stop.set()
    calling.result()
    assert answers == sorted(answers)
    assert set(answers) == {(200, 1), (200, 2)}


def test_a_slow_load_is_not_killed_and_stalls_nobody(site, probe):
    # Only the load after the inspection is slow, which keeps the test short.
    load = 'len(open(self.folder + "/loads").readlines()) == 2 and time.sleep(15)'
    assert results(probe.predict(3)) == [6]
    registering = background(Probe, site, "slow", load=load)
    while not registering.done():
        assert results(probe.predict(3, timeout_ms=10_000)) == [6]
        time.sleep(0.2)
    slow = registering.result()
    assert results(slow.predict(3)) == [6]
    assert len(slow.loads) == 2


def test_readiness_and_status_tell_when_no_worker_takes_work(site, probe):
    assert site.cli("status").stdout.count("probe") >= 1
    assert site.worker.terminate() == 0
    ready = site.http.get("/readyz")
    assert (ready.status_code, ready.json()["worker"]) == (503, False)
    assert site.status_of("/healthz") == 200
    status = site.cli("status", check=False)
    assert (status.returncode, "no worker takes work" in status.stdout) == (1, True)
    # With no worker, overdue items still leave the queue.
    probe.submit(3, timeout_ms=50)
    probe.wait_queued(0)
