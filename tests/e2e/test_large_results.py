"""Large inputs and results reach their callers, and hold up nobody else."""

import io
from contextlib import closing, contextmanager

import numpy as np
import pytest
import redis

import batchline
from batchline.core.data.items import Block
from batchline.core.errors import RetryLater
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.consumer import Consumer
from batchline.store.queue.settlements import Settlement, Work
from tests.support import models
from tests.support.probe import Probe, background, results
from tests.support.processes import wait_until

MIB = 2**20
NPZ = {"Content-Type": "tensor/npz", "Accept": "tensor/npz"}


@pytest.fixture(scope="module")
def site(make_module_stack, tmp_path_factory):
    stack, folder = make_module_stack(), tmp_path_factory.mktemp("models")
    stack.register("double", models.scale_onnx(folder / "double", shape=[-1]))
    stack.register("other", models.scale_onnx(folder / "other", 3))
    zeros = models.python_model(folder / "zeros", 'return {"y": [np.zeros(n, "f") for n in x]}')
    signature = {
        "inputs": [models.tensor("x", "INT64")],
        "outputs": [models.tensor("y", shape=[-1])],
    }
    stack.register("zeros", zeros, {"signature": signature}, trust_code=True)
    return stack


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def numbers(items, mib):
    return np.random.default_rng(0).random((items, mib * MIB // 4 // items), np.float32)


def blobs(site):
    with site.redis_client() as client:
        return client.keys(keys.blob("*"))


def test_large_calls_succeed_or_are_refused_while_another_model_answers(site):
    x = numbers(1, 60)
    body = npz(x=x)
    path = "/api/v1/models/double/predict"
    calls = [background(site.http.post, path, content=body, headers=NPZ) for _ in range(8)]
    while not all(call.done() for call in calls):
        assert results(site.predict("other", {"x": 2})) == [6]
    replies = [call.result() for call in calls]
    assert {reply.status_code for reply in replies} in ({200}, {200, 503})
    for reply in replies:
        assert reply.status_code == 503 or np.array_equal(
            np.load(io.BytesIO(reply.content))["y"], 2 * x
        )
    wait_until(lambda: not blobs(site))


@pytest.mark.parametrize("items", [1, 100])
def test_large_stored_results_are_whole(site, items):
    x = numbers(items, 20)
    with batchline.Client(site.url, site.key) as client:
        stored = client.wait(client.submit("double", [{"x": row} for row in x]), timeout=60)
    assert np.array_equal(stored.stack("y"), 2 * x)


def test_a_result_past_the_limit_is_an_error_that_names_it(site):
    (result,) = site.predict("zeros", {"x": 501 * MIB // 4}).json()["results"]
    assert f"larger than {500 * MIB} bytes" in result["error"]["message"]
    assert results(site.predict("zeros", {"x": 2})) == [[0, 0]]


def test_a_stored_request_keeps_no_more_than_the_limit(site):
    probe = Probe(site, "kept")
    probe.hold()
    location = probe.submit(3)
    with site.redis_client() as client:
        client.hset(keys.request(location.rpartition("/")[2]), "bytes", 500 * MIB)
    probe.release()
    (result,) = site.http.get(location, params={"wait": 60}).json()["results"]
    assert f"larger than {500 * MIB} bytes" in result["error"]["message"]


def large_settlement(lane="live"):
    settlement = Settlement(keys.queue_name("uid", lane))
    work = Work("request", "address", Block([0], {}), (), 0, 0, False, "key")
    settlement.succeed(work, [0], {"y": numbers(1, 9)})
    return settlement


def delivered_error(client):
    (message,) = client.lrange(keys.replies("address"), 0, -1)
    return messages.decode_outcomes(message).outcomes[0].failure()


def test_results_that_never_get_through_become_errors(redis_client, monkeypatch):
    settlement = large_settlement()

    def time_out(send):
        raise redis.TimeoutError

    monkeypatch.setattr(settlement, "send_ahead", time_out)
    with closing(Consumer(redis_client, "worker", "default")) as claims:
        for _ in range(2):
            with pytest.raises(redis.TimeoutError):
                claims.settle(settlement)
        claims.settle(settlement)
    assert "too large to be sent" in delivered_error(redis_client).message


@contextmanager
def configured(client, name, value):
    usual = client.config_get(name)[name]
    client.config_set(name, value)
    try:
        with closing(Consumer(client, "worker", "default")) as claims:
            yield claims
    finally:
        client.config_set(name, usual)


def test_results_longer_than_redis_allows_become_errors(redis_client):
    settlement = large_settlement()
    with configured(redis_client, "proto-max-bulk-len", 5 * MIB) as claims:
        for _ in range(2):
            with pytest.raises(redis.ResponseError):
                claims.settle(settlement)
        claims.settle(settlement)
    assert "too large to be sent" in delivered_error(redis_client).message


def test_results_are_kept_while_redis_takes_no_writes(redis_client):
    settlement = large_settlement()
    with configured(redis_client, "min-replicas-to-write", 1) as claims:
        for _ in range(5):
            with pytest.raises(redis.ResponseError):
                claims.settle(settlement)
    assert settlement.is_large


@pytest.mark.parametrize(("lane", "again"), [("live", True), ("background", False)])
def test_a_full_redis_gets_an_error_in_place_of_a_large_reply(redis_client, lane, again):
    with configured(redis_client, "maxmemory", 1) as claims:
        claims.settle(large_settlement(lane))
    assert isinstance(delivered_error(redis_client), RetryLater) == again
