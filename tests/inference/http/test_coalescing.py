"""Requests that reach the server in one turn of its loop get the replies that they would alone."""

import gzip
import http.client
import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import psutil
import pytest
from onnx import helper

from batchline.codecs.native.output_columns import COLUMNS_HEADER
from batchline.store.telemetry import failure_log
from tests.support import models
from tests.support.probe import results
from tests.support.processes import wait_until

AS_JSON = "Content-Type: application/json"
TABLE = np.arange(100, dtype=np.float32) * 10
WORKER_ELSEWHERE = """
from batchline.cli import main
from batchline.store.queue import consumer
consumer.read_shared_blob = lambda name, shared_blob: None
main(["worker", "--device", "cpu"])
"""


@pytest.fixture(scope="module")
def site(make_module_stack):
    """`lookup` gives ten times its input, and fails on 100 and above."""
    site = make_module_stack()
    graph = models.onnx_graph(
        [helper.make_node("Gather", ["table", "x"], ["y"])],
        [models.edge("x", "INT64")],
        [models.edge("y")],
        {"table": TABLE},
    )
    site.register("lookup", models.save_onnx(site.folder / "lookup", graph))
    return site


def request(site, values, key=None, binary=False, headers=(), model="lookup", **more):
    tensor = {"name": "x", "datatype": "INT64", "shape": [len(values)]}
    tail = np.array(values, np.int64).tobytes() if binary else b""
    tensor |= {"parameters": {"binary_data_size": len(tail)}} if binary else {"data": values}
    body = json.dumps({"inputs": [tensor], **more}).encode()
    lines = [
        f"POST /v2/models/{model}/infer HTTP/1.1",
        f"Authorization: Bearer {key or site.key}",
        f"Content-Length: {len(body + tail)}",
        *[f"Inference-Header-Content-Length: {len(body)}"] * binary,
        *headers,
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body + tail


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    body = response.read()
    return response.status, gzip.decompress(body) if response.getheader(
        "Content-Encoding"
    ) else body


@contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: process.status() == "stopped")
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def sent_together(site, requests, key=None, model="lookup", meanwhile=lambda: None):
    """The connections. The web process is stopped until every request waits for it."""
    with ExitStack() as stack:
        address = ("127.0.0.1", site.web.port)
        connections = [stack.enter_context(socket.create_connection(address, 60)) for _ in requests]
        for connection in connections:
            # The connection is accepted, and the key and the version are in the cache.
            connection.sendall(request(site, ["no number"], key, model=model))
            assert read_reply(connection)[0] == 400
        meanwhile()
        with paused(psutil.Process(site.web.pid)):
            for connection, text in zip(connections, requests, strict=True):
                connection.sendall(text)
        yield connections


def together(site, requests, key=None, model="lookup"):
    with sent_together(site, requests, key, model) as connections:
        return [read_reply(connection) for connection in connections]


def alone(site, requests):
    return [together(site, [text])[0] for text in requests]


def entries_made(site):
    with site.redis_client() as client:
        return client.info("commandstats").get("cmdstat_xadd", {"calls": 0})["calls"]


@pytest.mark.parametrize("binary", [False, True])
def test_each_coalesced_request_gets_its_own_rows_and_id(site, binary):
    requests = [request(site, [n, n + 50], binary=binary, id=f"r{n:02}") for n in range(30)]
    before = entries_made(site)
    replies = [json.loads(body) for _, body in together(site, requests)]
    assert [(reply["id"], reply["outputs"][0]["data"]) for reply in replies] == [
        (f"r{n:02}", [n * 10, n * 10 + 500]) for n in range(30)
    ]
    # Alone, they would share entries of a quarter of a batch.
    assert entries_made(site) - before == 1


def post(site, path, body, headers=()):
    text = json.dumps(body)
    lines = [f"POST {path} HTTP/1.1", f"Authorization: Bearer {site.key}", *headers]
    return "\r\n".join([*lines, f"Content-Length: {len(text)}", "", text]).encode()


def native(site, *values, headers=(), **more):
    items = [x if isinstance(x, dict) else {"inputs": {"x": x}} for x in values]
    return post(site, "/api/v1/models/lookup/predict", {"items": items, **more}, headers)


def without_ids(replies):
    ids = [id for _, body in replies for id in re.findall(rb"[0-9a-f]{32}", body)]
    assert len(set(ids)) == len(ids)
    return [(status, re.sub(rb"[0-9a-f]{32}", b"", body)) for status, body in replies]


def test_native_requests_share_one_entry_and_get_their_own_items(site):
    items = [[{"id": f"r{n}", "inputs": {"x": n}}, n + 50] for n in range(30)]
    before = entries_made(site)
    replies = together(site, [native(site, *each, headers=[AS_JSON]) for each in items])
    assert entries_made(site) - before == 1
    assert [
        [(each["id"], each["outputs"]["y"]) for each in json.loads(body)["results"]]
        for _, body in replies
    ] == [[(f"r{n}", n * 10), ("1", n * 10 + 500)] for n in range(30)]


@pytest.mark.parametrize("odd", [7, 100, "no number", {"id": "1", "inputs": {"x": 7}}, {"y": 1}])
def test_native_requests_of_every_kind_get_what_they_would_alone(site, odd):
    kinds = [
        {},
        {"outputs": ["y"]},
        {"outputs": ["unknown"]},
        {"parameters": {"unknown": 1}},
        {"trace": True},
        {"callback_url": "https://example.com/"},
        {"headers": [AS_JSON, f"{COLUMNS_HEADER}: 1"]},
        {"headers": [AS_JSON, "Accept: tensor/safetensors"]},
    ]
    values = [[1], [odd], [3, 4], [odd, 6], [odd, odd], [], []]
    requests = [native(site, *x, **{"headers": [AS_JSON]} | kind) for kind in kinds for x in values]
    assert without_ids(together(site, requests)) == without_ids(alone(site, requests))


def logged_failures(site):
    with site.redis_client() as client:
        found = failure_log.read_failures(client, lambda _, code: code == "model_error", 100)
    return {each.request: each.indexes for each in found}


def test_requests_of_several_protocols_share_an_entry_and_keep_their_own_ids_and_errors(site):
    requests = [native(site, 1), native(site, "no number", 2, 100), native(site, 3)]
    requests += [post(site, "/v1/models/lookup:predict", {"instances": [4, 5]})]
    before = entries_made(site)
    first, second, third, fourth = [json.loads(body) for _, body in together(site, requests)]
    assert entries_made(site) - before == 1
    assert [
        [each.get("outputs") or each["error"]["code"] for each in reply["results"]]
        for reply in (first, second, third)
    ] == [[{"y": 10}], ["invalid_input", {"y": 20}, "model_error"], [{"y": 30}]]
    assert fourth["predictions"] == [40, 50]
    assert len({first["id"], second["id"], third["id"]}) == 3
    wait_until(lambda: second["id"] in site.worker.log)
    assert first["id"] not in site.worker.log


def test_each_coalesced_request_that_fails_is_logged_under_an_id_of_its_own(site):
    rows = [1, 2, 3, 100], [1, 2, 3, 4], [100, 2, 3, 100]
    together(site, [request(site, values) for values in rows])

    def ids():
        return [id for id, failed in logged_failures(site).items() if 3 in failed]

    wait_until(lambda: len(ids()) == 2)
    assert sorted(logged_failures(site)[id] for id in ids()) == [[0, 3], [3]]
    wait_until(lambda: all(id in site.worker.log for id in ids()))


def test_requests_of_every_kind_get_what_they_would_alone(site):
    kinds = [
        {},
        {"binary": True},
        {"parameters": {"binary_data_output": True}},
        {"outputs": [{"name": "y", "parameters": {"classification": 1}}]},
        {"outputs": [{"name": "unknown"}]},
        {"headers": ["Accept-Encoding: gzip"]},
        {"headers": ["Inference-Header-Content-Length: many"]},
        {"key": "bl_unknown"},
    ]
    values = [[1], [2], [3, 4], [5, 6], [], []]
    requests = [request(site, x, **kind) for kind in kinds for x in values]
    replies = together(site, requests)
    assert replies == alone(site, requests)
    assert {status for status, _ in replies} == {200, 400, 401}


@pytest.mark.parametrize(("bad", "status"), [(1.5, 400), (2**63, 400), ([7], 400), (100, 500)])
def test_a_bad_item_fails_only_its_own_request(site, bad, status):
    requests = [request(site, [1, 2]), request(site, [3, bad]), request(site, [4, 5])]
    replies = together(site, requests)
    assert [reply[0] for reply in replies] == [200, status, 200]
    assert replies == alone(site, requests)


def test_each_coalesced_request_counts_against_the_keys_rate(site):
    fields = {"name": "slow", "rate": 3}
    key = site.http.post("/api/v1/keys", json=fields, headers=site.manage_headers).json()["key"]
    replies = together(site, [request(site, [n], key) for n in range(12)], key)
    assert sorted(status for status, _ in replies) == [200] * 3 + [429] * 9


def test_a_coalesced_request_that_hangs_up_is_kept_from_the_model(site):
    (engine,) = psutil.Process(site.worker.pid).children()
    failures = site.worker.log.count("model_error")
    with site.redis_client() as client, ExitStack() as stopped:

        def skipped():
            states = [s for key in client.keys("*:live:entries") for s in client.hvals(key)]
            return any(b"abandoned" in state for state in states)

        # A claim that the engine has already sent must end first.
        stopped.enter_context(paused(engine))
        wait_until(lambda: all(c["cmd"] != "blpop" for c in client.client_list()))
        with sent_together(site, [request(site, [n]) for n in (1, 100, 2)]) as connections:
            connections.pop(1).close()
            wait_until(skipped)
            stopped.close()
            replies = [json.loads(read_reply(connection)[1]) for connection in connections]
    assert [reply["outputs"][0]["data"] for reply in replies] == [[10], [20]]
    assert site.worker.log.count("model_error") == failures


def test_a_group_that_redis_loses_is_not_queued_again(site):
    (engine,) = psutil.Process(site.worker.pid).children()
    before = entries_made(site)
    with site.redis_client() as client, paused(engine):
        wait_until(lambda: all(c["cmd"] != "blpop" for c in client.client_list()))
        with sent_together(site, [request(site, [n]) for n in range(3)]) as connections:
            wait_until(lambda: entries_made(site) > before)
            client.delete(*client.keys("*:web:*"))
            assert [read_reply(connection)[0] for connection in connections] == [503] * 3
    assert entries_made(site) - before == 1


def test_large_tensors_go_around_redis_or_through_it_for_a_worker_elsewhere(site):
    source = models.scale_onnx(site.folder / "double", shape=[2**15])
    site.register("double", source, {"batching": {"max_items": 1}})

    def predict(n):
        reply = site.predict("double", {"x": [n] * 2**15}, {"x": [-n] * 2**15})
        return [set(y) for y in results(reply)]

    def bytes_to_redis():
        with site.redis_client() as client, ThreadPoolExecutor(4) as threads:
            before = client.info("stats")["total_net_input_bytes"]
            assert list(threads.map(predict, range(4))) == [[{2 * n}, {-2 * n}] for n in range(4)]
            return client.info("stats")["total_net_input_bytes"] - before

    # The results, of the same size, always go through Redis.
    size = 8 * 4 * 2**15
    assert bytes_to_redis() < 1.5 * size or sys.platform != "linux"
    site.worker.terminate()
    site.start_python(WORKER_ELSEWHERE)
    assert bytes_to_redis() > 2 * size


@pytest.fixture(scope="module")
def canary(site):
    """The path of the canary of `lookup`, which has a second version."""
    site.register("lookup", site.folder / "lookup")
    return "/api/v1/models/lookup/aliases/live/canary"


def test_coalesced_requests_follow_their_routing_keys_and_count_for_the_canary(site, canary):
    path, manage = canary, site.manage_headers
    policy = {"version": 2, "percent": 50, "min_requests": 1000}
    assert site.http.put(path, json=policy, headers=manage).status_code == 200
    requests = [request(site, [n], headers=[f"Batchline-Routing-Key: {n}"]) for n in range(24)]
    before = entries_made(site)
    replies = together(site, requests)
    assert entries_made(site) - before == 2
    assert replies == alone(site, requests)
    taken = [json.loads(body)["model_version"] for _, body in replies].count("2")

    def counted():
        return site.http.get(path, headers=manage).json()["recent"]["requests"]

    wait_until(lambda: counted() == 2 * taken, counted)
    site.http.delete(path, headers=manage)


def test_a_new_canary_divides_the_first_group_by_its_routing_keys(site, canary):
    requests = [request(site, [n], headers=[f"Batchline-Routing-Key: {n}"]) for n in range(24)]
    policy = {"version": 2, "percent": 50}
    start = partial(site.http.put, canary, json=policy, headers=site.manage_headers)
    # The cache hears of the change only when the queue refuses the group.
    with sent_together(site, requests, meanwhile=start) as connections:
        replies = [read_reply(connection) for connection in connections]
    assert replies == alone(site, requests)
    assert {json.loads(body)["model_version"] for _, body in replies} == {"1", "2"}
    site.http.delete(canary, headers=site.manage_headers)


def test_a_refused_group_stays_on_its_side_of_a_canary(site, canary):
    path, manage = canary, site.manage_headers
    policy = {"version": 2, "percent": 50, "min_requests": 1000}
    assert site.http.put(path, json=policy, headers=manage).status_code == 200
    *replies, bad = together(site, [request(site, [n]) for n in [*range(23), 1.5]])
    assert bad[0] == 400
    assert len({json.loads(body)["model_version"] for _, body in replies}) == 1
    site.http.delete(path, headers=manage)


def test_requests_with_large_results_do_not_share_the_limits_on_results(site):
    graph = models.onnx_graph(
        [helper.make_node("Expand", ["x", "shape"], ["y"])],
        [models.edge("x", "INT64", ["batch", 1])],
        [models.edge("y", "INT64", ["batch", 2**18])],
        {"shape": np.array([1, 2**18])},
    )
    site.register("spread", models.save_onnx(site.folder / "spread", graph))
    tensor = {"name": "x", "datatype": "INT64", "shape": [1, 1], "data": [7]}
    body = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
    before = entries_made(site)
    replies = together(site, [post(site, "/v2/models/spread/infer", body)] * 6, model="spread")
    assert {(status, body[-8]) for status, body in replies} == {(200, 7)}
    assert entries_made(site) - before == 3
