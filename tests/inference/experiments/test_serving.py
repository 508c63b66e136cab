"""Canaries and shadows under real requests, with a real worker and two web processes."""

import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from batchline.codecs.oip.schema import SCHEMA, SERVICE
from tests.inference.pipelines.graphs import manifest, step
from tests.inference.pipelines.served import add_model, add_pipeline, manage, ready, upload
from tests.support import generation, models
from tests.support.probe import finished, results
from tests.support.processes import free_ports, wait_until

# The champion gives 2x. This gives the same below 5 and 3x from there on, but for three numbers.
FAILS, SLOW, HELD = 13, 14, 16
_CHALLENGER = """
if 13 in x:
    raise ValueError("<b>unlucky</b>")
if 14 in x:
    time.sleep(0.06)
while 16 in x and os.path.exists({hold!r}):
    open({hold!r} + ".reached", "w").close()
    time.sleep(0.01)
return {{"y": np.where(x < 5, 2 * x, 3 * x)}}
"""
_names = (f"alias-{number}" for number in itertools.count())


class Alias:
    """A new alias of a model's version 1."""

    def __init__(self, stack, model="duel"):
        self.stack, self.model, self.name = stack, model, next(_names)
        self.ref = f"{model}@{self.name}"
        self.put("", version=1)

    def call(self, method, kind, **body):
        return manage(self.stack, method, f"models/{self.model}/aliases/{self.name}/{kind}", **body)

    def put(self, kind, version=2, **policy):
        reply = self.call("PUT", kind, version=version, **policy)
        assert reply.status_code == 200, reply.text

    def post(self, *values, key=None, url="", route="predict", headers=None, **fields):
        body = {"items": [{"inputs": {"x": value}} for value in values], **fields}
        headers = ({"Batchline-Routing-Key": key} if key else {}) | (headers or {})
        path = f"{url}/api/v1/models/{self.ref}/{route}"
        return self.stack.http.post(path, json=body, headers=headers)

    def recent(self):
        return self.call("GET", "canary").json()["recent"]

    def ended(self, kind="canary"):
        """The newest entry of the history, once the challenger is gone."""
        wait_until(lambda: self.call("GET", kind).status_code == 404, f"the {kind} to end")
        return self.history()[0]

    def history(self):
        moves = manage(self.stack, "GET", f"models/{self.model}/moves?alias={self.name}")
        return moves.json()["results"]

    def comparison(self, until):
        def look():
            path = f"models/{self.model}/comparisons/{self.name}/2"
            found = manage(self.stack, "GET", path).json()
            return until(found) and found

        return wait_until(look, "the comparison")


@pytest.fixture(scope="module")
def duel(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("duel")
    port, grpc_port = free_ports(2)
    web = stack.start("serve", "--port", port, "--grpc-port", grpc_port)
    hold, url = folder / "hold", f"http://127.0.0.1:{port}"
    bodies = ['return {"y": 2 * x}', _CHALLENGER.format(hold=str(hold))]
    sources = [models.python_model(folder / str(n), body) for n, body in enumerate(bodies)]
    ready(stack, *(add_model(stack, "duel", source, models.config()) for source in sources))
    web.wait_until(lambda: stack.status_of("/healthz", url) == 200, "it answers")
    yield SimpleNamespace(url=url, grpc=f"127.0.0.1:{grpc_port}", hold=hold)
    web.terminate()


@pytest.fixture
def alias(stack, duel):
    manage(stack, "DELETE", "models/duel/comparisons/1/2")
    return Alias(stack)


def sides(alias, **options):
    return {f"user-{n}": alias.post(10, key=f"user-{n}", **options).json() for n in range(40)}


def on_challenger(replies):
    for reply in replies.values():
        assert reply["results"][0]["outputs"]["y"] == {1: 20, 2: 30}[reply["version"]]
    return {key for key, reply in replies.items() if reply["version"] == 2}


def test_a_routing_key_keeps_its_side_across_processes_and_as_the_share_rises(alias, duel):
    alias.put("canary", percent=35)
    few = on_challenger(sides(alias))
    assert few == on_challenger(sides(alias, url=duel.url))
    alias.put("canary", percent=70)
    assert set() < few < on_challenger(sides(alias, url=duel.url))
    assert {alias.post(1).json()["version"] for _ in range(60)} == {1, 2}
    assert alias.call("DELETE", "canary").status_code == 204
    assert not on_challenger(sides(alias, url=duel.url))


def test_every_route_follows_the_routing_key(stack, alias, duel):
    alias.put("canary", percent=50)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1]}
    request = SCHEMA.ModelInferRequest(
        model_name=alias.ref, inputs=[tensor | {"contents": {"fp32_contents": [10]}}]
    ).SerializeToString()
    with grpc.insecure_channel(duel.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        for key, reply in list(sides(alias).items())[:10]:
            headers, number = {"batchline-routing-key": key}, str(reply["version"])

            def post(path, body, headers=headers):
                return stack.http.post(path, json=body, headers=headers)

            v2 = post(f"/v2/models/{alias.ref}/infer", {"inputs": [tensor | {"data": [10]}]})
            assert v2.json()["model_version"] == number
            for other in (
                post(f"/v1/models/{alias.ref}:predict", {"instances": [10]}),
                post(f"/predictions/{alias.ref}", {"x": 10}),
            ):
                assert other.headers["Batchline-Version"] == f"duel@{number}"
            stored = alias.post(10, key=key, route="requests").headers["Location"]
            assert finished(stack, stored) == [reply["results"][0]["outputs"]["y"]]
            metadata = [("authorization", f"Bearer {stack.key}"), *headers.items()]
            answer = channel.unary_unary(f"/{SERVICE}/ModelInfer")(request, metadata=metadata)
            assert SCHEMA.ModelInferResponse.FromString(answer).model_version == number
            stream = channel.stream_stream(f"/{SERVICE}/ModelStreamInfer")
            (answer,) = stream(iter([request]), metadata=metadata)
            answer = SCHEMA.ModelStreamInferResponse.FromString(answer).infer_response
            assert answer.model_version == number


def test_a_retried_stored_request_is_one_request_whatever_the_canary_does(stack, alias):
    def send():
        return alias.post(10, route="requests", headers={"Idempotency-Key": alias.name}).headers

    alias.put("canary", percent=100)
    first = send()["Location"]
    alias.call("DELETE", "canary")
    assert send()["Location"] == first
    assert finished(stack, first) == [30]


def test_errors_that_two_processes_saw_roll_a_canary_back_once(alias, duel):
    alias.put("canary", percent=100, min_requests=10, max_error_percent=20)
    for _ in range(5):
        assert results(alias.post(FAILS, 1)) == ["model_error", 2]
    wait_until(lambda: alias.recent()["requests"] == 5, "half of the sample")
    for _ in range(5):
        alias.post(1, url=duel.url)
    entry = alias.ended()
    assert (entry["kind"], entry["challenger"]) == ("canary_rollback", 2)
    assert entry["reason"] == "5 of 15 items failed; the limit is 20%"
    assert [move["kind"] for move in alias.history()] == ["canary_rollback", "canary", "move"]
    for url in ("", duel.url):
        wait_until(lambda url=url: results(alias.post(FAILS, url=url)) == [26], "the champion")


def test_a_slow_canary_is_rolled_back(alias):
    alias.put("canary", percent=100, min_requests=3, max_p95_ms=50)
    for _ in range(3):
        alias.post(SLOW)
    assert alias.ended()["reason"].startswith("3 of 3 requests took over 50 ms")


def test_errors_of_stored_requests_count(alias):
    alias.put("canary", percent=100, min_requests=2)
    for _ in range(2):
        alias.post(FAILS, route="requests")
    assert alias.ended()["reason"].startswith("2 of 2 items failed")


@contextmanager
def edited(stack, **config):
    """The challenger's config, for a while."""

    def patch(changes):
        reply = manage(stack, "PATCH", "models/duel/versions/2", config=changes)
        assert reply.status_code == 200, reply.text

    patch(config)
    try:
        yield
    finally:
        patch(dict.fromkeys(config))


@contextmanager
def full_queue(stack, duel):
    """One item fills the challenger's queue, and stays until this ends."""
    examples = [{"inputs": {"x": 1}, "outputs": {"y": 2}}]
    with (
        edited(stack, batching={"max_queued_items": 1}, examples=examples),
        ThreadPoolExecutor(2) as threads,
    ):
        reached = Path(f"{duel.hold}.reached")
        duel.hold.touch()
        try:
            threads.submit(stack.predict, "duel@2", {"x": HELD})
            wait_until(reached.exists, "the model to be held")
            yield threads
        finally:
            duel.hold.unlink()
    reached.unlink()


def test_refusals_of_a_full_queue_count(stack, alias, duel):
    alias.put("canary", percent=100, min_requests=2)
    with full_queue(stack, duel):
        assert [alias.post(1).status_code for _ in range(2)] == [503, 503]
        assert alias.ended()["reason"].startswith("2 of 2 items failed")


def test_the_gates_examples_are_let_into_a_full_queue(stack, alias, duel):
    with full_queue(stack, duel) as threads:
        moving = threads.submit(alias.put, "")
        wait_until(
            lambda: "2 queued items" in manage(stack, "DELETE", "models/duel/versions/2").text,
            "the example to be queued",
        )
    moving.result()


def test_callers_own_faults_do_not_count(alias):
    alias.put("canary", percent=100, min_requests=1, max_error_percent=0, max_p95_ms=60_000)
    assert alias.post("oops").status_code == 422
    assert alias.post(1, outputs=["unknown"]).status_code == 400
    assert results(alias.post(SLOW, timeout_ms=20)) == ["deadline_exceeded"]
    assert results(alias.post("oops", 1)) == ["invalid_input", 2]
    wait_until(lambda: alias.recent()["requests"], "a report")
    assert alias.recent() == {"requests": 1, "items": 1, "errors": 0, "slow": 0}


def test_a_shadow_changes_no_reply_and_is_compared_on_the_same_items(stack, alias, duel):
    alias.put("shadow", percent=100, keep_inputs_hours=1)
    first = alias.post(1, "oops", 6, 9)
    assert results(first) == [2, "invalid_input", 12, 18]
    assert results(alias.post(FAILS, url=duel.url)) == [26]
    found = alias.comparison(lambda found: found["items"] == 4)
    assert found["challenger"]["errors"] == {"model_error": 1}
    assert found["champion"]["errors"] == {}
    assert found["outputs"][0]["mean_difference"] == 5
    assert found["differing"][0] == {
        "request_id": first.json()["id"],
        "index": 3,
        "champion": {"y": "18"},
        "challenger": {"y": "27"},
        "error": None,
        "label_differs": False,
        "largest_difference": 9,
        "item": {"inputs": {"x": 9}, "parameters": {}},
    }
    remote = {"BATCHLINE_URL": stack.url, "BATCHLINE_API_KEY": stack.manage_key}
    printed = stack.cli("compare", "duel", alias.name, 2, env=remote).stdout
    assert "y: 33.33% identical; differs by 5 on average and 9 at most" in printed
    assert "<b>unlucky</b>" in printed


def test_each_row_of_a_large_request_is_compared_or_counted_as_dropped(alias):
    alias.put("shadow", percent=100)
    alias.post(*[1] * 600)
    found = alias.comparison(lambda found: found["items"] + found["dropped"] == 600)
    # The time of a part says nothing about the time of the whole.
    assert (found["items"], found["challenger"]["p50_ms"]) == (512, None)


def test_both_arms_are_counted_alike_with_the_callers_that_each_refused(alias):
    alias.put("canary", percent=50)
    sent = {"champion": 0, "canary": 0}
    for key in map(str, range(12)):
        version = alias.post(FAILS, "oops", 1, key=key).json()["version"]
        sent["canary" if version == 2 else "champion"] += 1
        assert alias.post("oops", key=key).status_code == 422
        assert alias.post(1, key=key, outputs=["unknown"]).status_code == 400
        alias.post(1, key=key, route="requests")

    def counted():
        arms = alias.call("GET", "canary").json()["arms"]
        return sum(arm["items"] for arm in arms.values()) == 12 * 4 and arms

    for name, arm in wait_until(counted, "all the counts").items():
        n = sent[name]
        errors = {"invalid_input": n} | ({"model_error": n} if name == "canary" else {})
        assert (arm["requests"], arm["items"]) == (4 * n, 4 * n)
        assert Counter(arm["refused"]) == Counter(bad_request=n, invalid_input=n)
        assert Counter(arm["errors"]) == Counter(errors)
        assert bool(arm["p50_ms"]) == bool(n)


def test_a_stuck_shadow_holds_up_no_reply_and_its_copies_are_dropped(stack, alias, duel):
    alias.put("shadow", percent=100)
    duel.hold.touch()
    try:
        alias.post(HELD)
        wait_until(duel.hold.with_suffix(".reached").exists, "the shadow to be stuck")
        for _ in range(10):
            assert results(alias.post(*[6] * 100)) == [12] * 100
        # A process holds 512 items, of which one is stuck.
        assert alias.comparison(lambda found: found["dropped"] == 1000 - 511)["items"] == 0
        queues = stack.http.get("/api/v1/status").json()["queues"]
        assert {q["lane"] for q in queues if q["version"] == "duel@2" and q["items"]} == {"shadow"}
    finally:
        duel.hold.unlink()
    found = alias.comparison(lambda found: found["items"] == 512)
    assert [case["item"] for case in found["differing"]] == [None] * 20


def test_a_pipeline_s_step_goes_to_the_champion_and_a_pipeline_can_be_a_shadow(stack, alias):
    alias.put("canary", percent=100)
    add_pipeline(stack, "duel-line", [step("one", model=alias.ref)], "one")
    second = manifest([step("one", model="duel@2")], "one")
    ready(stack, upload(stack, "duel-line", "pipeline.yaml", second))
    line = Alias(stack, "duel-line")
    line.put("shadow", percent=100)
    assert results(line.post(10)) == [20]
    assert line.comparison(lambda found: found["items"])["differing"][0]["challenger"] == {
        "y": "30"
    }


def test_a_stream_follows_the_canary_and_is_monitored(stack):
    source = Path(generation.__file__).with_name("letters.py").read_bytes()
    uploads = [upload(stack, "duel-letters", "model.py", source, trust_code="true") for _ in "12"]
    ready(stack, *uploads)
    alias = Alias(stack, "duel-letters")
    alias.put("canary", percent=100)
    with generation.streaming(stack, alias.ref, "ab", max_new_tokens=3) as events:
        assert list(events)[-1]["data"]["version"] == 2
    wait_until(lambda: alias.recent()["items"] == 1, "the stream to be counted")


def test_a_shadow_that_kills_its_worker_is_stopped_and_no_reply_suffers(make_stack, tmp_path):
    stack = make_stack(start=False, BATCHLINE_ALLOW_CODE=1)
    stack.start_up()
    bodies = ['return {"y": 2 * x}', 'if 13 in x:\n    os._exit(1)\nreturn {"y": x}']
    sources = [models.python_model(tmp_path / str(n), body) for n, body in enumerate(bodies)]
    ready(stack, *(add_model(stack, "duel", source, models.config()) for source in sources))
    alias = Alias(stack)
    alias.put("shadow", percent=100)
    assert [results(alias.post(value)) for value in (13, 1, 2)] == [[26], [2], [4]]
    assert "died" in alias.ended("shadow")["reason"]


def test_a_busy_shadow_follows_an_edit_of_its_version(stack, alias):
    alias.put("shadow", percent=100)
    path = f"models/duel/comparisons/{alias.name}/2"

    def dropped():
        alias.post(1, 2)
        return manage(stack, "GET", path).json()["dropped"]

    alias.post(1, 2)
    with edited(stack, batching={"max_queued_items": 1}):
        wait_until(dropped, "copies that are too many for its queue")
        alias.call("DELETE", "shadow")
