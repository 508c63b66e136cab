"""Redis and web processes that are killed, wiped, filled or stopped."""

import shutil
import signal

import psutil
import pytest

from tests.support.probe import HELD, Probe, background, finished, results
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
    site.wait_ready()
    return shared_probe


@pytest.mark.parametrize("wiped", [False, True])
def test_everything_reconnects_when_redis_returns(site, probe, wiped):
    assert results(probe.predict(3)) == [6]
    running, queued = probe.hold(), probe.submit(4)
    waiting = background(probe.predict, 5)
    probe.wait_queued(3)
    site.redis.kill()
    for refused in (waiting.result(), probe.predict(6), site.http.get(queued)):
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert site.http.get("/readyz").json()["redis"] is False
    probe.release()
    if wiped:
        shutil.rmtree(site.home / "redis")
    site.start_redis()
    assert results(probe.predict(7)) == [14]
    if wiped:
        assert site.http.get(queued).status_code == 404
    else:
        assert (finished(site, running), finished(site, queued)) == ([2 * HELD], [8])
    assert probe.seen.count(HELD) == 1
    probe.wait_queued(0)


def test_a_waiting_caller_is_told_when_redis_is_emptied(site, probe):
    waiting = background(probe.predict, HELD)
    wait_until(lambda: probe.calls)
    site.redis_client().flushall()
    assert waiting.result().status_code == 503
    probe.release()
    wait_until(lambda: probe.predict(3).status_code == 200)


def test_a_stored_request_outlives_its_web_process(site, probe):
    probe.hold()
    location = probe.submit(3)
    waiting = background(probe.predict, 4)
    probe.wait_queued(3)
    site.web.kill()
    assert waiting.exception()
    site.start_web()
    # Its presence would lapse by itself within seconds.
    client = site.redis_client()
    client.delete(min(client.keys("*:web:*"), key=client.pttl))
    probe.release()
    assert finished(site, location) == [6]
    probe.wait_queued(0)
    assert probe.seen == [HELD, 3]


def test_a_web_process_finishes_its_requests_on_sigterm(site, probe):
    waiting = background(probe.predict, HELD)
    wait_until(lambda: probe.calls)
    location = probe.submit(3)
    polling = background(site.http.get, f"{location}?wait=200")
    stored = f"bl1:request:{location.rpartition('/')[2]}"
    wait_until(lambda: site.redis_client().hexists(stored, "watchers"))
    web = site.web
    web.send_signal(signal.SIGTERM)
    wait_until(lambda: site.status_of("/healthz") is None, "the port to close")
    probe.release()
    assert (results(waiting.result()), results(polling.result())) == ([2 * HELD], ["pending"])
    assert web.wait() == 0
    site.start_web()


@pytest.mark.parametrize("used", [0.9, 2])
def test_a_redis_short_of_memory_refuses_work_and_still_drains(site, probe, used):
    probe.hold()
    location = probe.submit(3)
    client = site.redis_client()
    usual = client.config_get("maxmemory")["maxmemory"]
    client.config_set("maxmemory", int(client.info("memory")["used_memory"] / used))
    refused = wait_until(lambda: (r := probe.post("requests", 4)).status_code == 503 and r)
    assert "memory" in refused.text
    assert refused.headers["Retry-After"] == "1"
    probe.release()
    assert finished(site, location) == [6]
    client.config_set("maxmemory", usual)
    wait_until(lambda: probe.predict(3).status_code == 200)


# Only the longer run shows a small leak of memory.
@pytest.mark.parametrize("requests", [500, pytest.param(5000, marks=pytest.mark.heavy)])
def test_unfetched_results_leave_nothing_behind(site, probe, requests):
    site.web.terminate()
    web = psutil.Process(site.start_web(BATCHLINE_RESULT_TTL_SECONDS=2).pid)
    client = site.redis_client()
    for key in client.keys("*:request:*"):
        client.delete(key)

    def traffic(count, first):
        for number in range(first, first + count):
            location = probe.submit(number, headers={"Idempotency-Key": str(number)})
            if number % 2:
                assert finished(site, location) == [2 * number]
        wait_until(lambda: not client.keys("*:request:*") and not client.keys("*:queue*"))
        passing = (b":wake:", b":sweeping", b":web:", b":replies:", b":celery:", b":waiting")
        passing += (b":fresh:", b":unfolded", b":series:", b":active", b":usage")
        kept = {key for key in client.keys("*") if not any(part in key for part in passing)}
        return kept, web.memory_info().rss

    keys, memory = traffic(300, 100)
    keys_after, memory_after = traffic(requests, 1000)
    assert keys_after <= keys
    assert memory_after < memory + 4 * 2**20
    lasting = {key.decode().split(":")[1] for key in client.keys("*") if client.ttl(key) == -1}
    assert lasting <= {"epoch", "counted", "consumers", "consumer", "pool", "celery"}
