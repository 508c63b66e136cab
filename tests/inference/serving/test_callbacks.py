"""Stored requests with real processes: callbacks, retries, and long polls."""

import httpx
import pytest
from standardwebhooks import Webhook

import batchline
from tests.inference.pipelines.graphs import manifest, step
from tests.support import models
from tests.support.probe import HELD, RAISES, Probe, background, finished
from tests.support.processes import wait_until
from tests.support.receiver import Receiver


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as server:
        yield server


@pytest.fixture(scope="module")
def stack(make_module_stack, receiver):
    return make_module_stack(BATCHLINE_CALLBACK_URLS=f"{receiver.url}/hooks")


@pytest.fixture(scope="module")
def own_probe(stack):
    return Probe(stack, "probe")


@pytest.fixture
def probe(own_probe):
    own_probe.forget()
    yield own_probe
    own_probe.release()
    own_probe.wait_queued(0)


def told(receiver, location, count=1):
    def messages():
        return [m for m in receiver.messages if location.endswith(m.json()["data"]["id"])]

    wait_until(lambda: len(messages()) >= count, "a callback")
    return messages()


def test_a_request_is_told_however_it_ends(stack, probe, receiver):
    hook = {"callback_url": f"{receiver.url}/hooks/a?b=c"}
    probe.hold()
    done = probe.submit(3, "a", RAISES, **hook)
    cancelled, overdue = probe.submit(4, **hook), probe.submit(5, 6, timeout_ms=1, **hook)
    stack.http.delete(cancelled)
    assert told(receiver, cancelled)[0].json()["data"]["error_counts"] == {"cancelled": 1}
    assert told(receiver, overdue)[0].json()["data"]["error_counts"] == {"deadline_exceeded": 2}
    assert told(receiver, done, 0) == []
    receiver.answers.append(503)
    probe.release()
    _, message = told(receiver, done, 2)
    secret = stack.http.get("/api/v1/deliveries/secret", headers=stack.manage_headers).json()
    checked = Webhook(secret["secret"]).verify(message.body, message.headers)
    assert (message.path, checked["type"]) == ("/hooks/a?b=c", "request.done")
    assert checked["data"] == {
        "id": done.rpartition("/")[2],
        "model": "probe",
        "version": 1,
        "status": "done",
        "items": 3,
        "errors": 2,
        "error_counts": {"invalid_input": 1, "model_error": 1},
    }
    with stack.redis_client() as redis:
        wait_until(lambda: not redis.keys("bl1:callback*"), "Redis to forget them")


def test_a_pipelines_request_is_told_too(stack, probe, receiver, tmp_path):
    (tmp_path / "p.yaml").write_bytes(manifest([step("probe")], "probe"))
    with batchline.Client(stack.url, stack.manage_key) as client:
        client.register("p", tmp_path / "p.yaml")
        request_id = client.submit("p", [3, RAISES], callback_url=f"{receiver.url}/hooks")
        data = told(receiver, request_id)[0].json()["data"]
        assert (data["model"], data["error_counts"]) == ("p", {"model_error": 1})
        assert client.poll(request_id)[0]["y"] == 6


def test_a_callback_is_refused_where_none_would_come(probe, receiver):
    refused = probe.post("requests", 3, callback_url=f"{receiver.url}/other")
    assert refused.status_code == 403
    assert refused.json()["error"]["message"].startswith("callback_url: ")
    assert probe.predict(3, callback_url=f"{receiver.url}/hooks").status_code == 400
    assert (probe.queued(), probe.seen) == (0, [])


def test_a_retry_finds_its_request_after_the_alias_has_gone_elsewhere(stack, tmp_path):
    with batchline.Client(stack.url, stack.manage_key) as client:
        client.register("moving", models.scale_onnx(tmp_path / "1"), alias="next")
        client.register("moving", models.linear_onnx(tmp_path / "2"))
        first = client.submit("moving@next", {"x": 3}, idempotency_key="k")
        alias = "/api/v1/models/moving/aliases/next"
        assert stack.http.delete(alias, headers=stack.manage_headers).status_code == 204
        assert client.submit("moving@next", {"x": 3}, idempotency_key="k") == first
        client.set_alias("moving", "next", 2, reason="a test", allow_breaking=True)
        assert client.submit("moving@next", {"x": 3}, idempotency_key="k") == first
        assert client.wait(first).stack("y").tolist() == [6]
        with pytest.raises(batchline.InvalidInput):
            client.submit("moving@next", {"x": 3}, idempotency_key="another")


def test_a_long_poll_ends_when_its_caller_hangs_up(stack, probe):
    location = probe.hold()
    with stack.redis_client() as redis, redis.monitor() as monitor:
        with pytest.raises(httpx.ReadTimeout):
            stack.http.get(location, params={"wait": 300}, timeout=0.5)

        def looked_for_the_last_time():
            command = monitor.next_command()["command"]
            # The end of a `Look` with no watcher.
            return location.rpartition("/")[2] in command and ",false,false]" in command

        wait_until(looked_for_the_last_time, interval=0)


def test_a_stopping_server_answers_a_poll_and_its_successor_calls_back(stack, probe, receiver):
    location = probe.submit(HELD, callback_url=f"{receiver.url}/hooks")
    polling = background(stack.http.get, location, params={"wait": 300})
    with stack.redis_client() as redis:
        wait_until(lambda: redis.hexists(f"bl1:request:{location.rpartition('/')[2]}", "watchers"))
    assert stack.web.terminate() == 0
    assert (polling.result().status_code, polling.result().json()["status"]) == (200, "pending")
    probe.release()
    stack.start_web()
    assert told(receiver, location)[0].json()["data"]["errors"] == 0
    assert finished(stack, location) == [2 * HELD]
