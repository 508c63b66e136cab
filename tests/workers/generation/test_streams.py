"""Generation on the native API, through a real worker."""

from itertools import islice

import pytest

from tests.support.generation import (
    ENDLESS,
    read_events,
    register_letters,
    repeated,
    streaming,
    text_of,
)
from tests.support.processes import wait_until

GOOD = {"inputs": {"prompt": "abc"}}
BAD = [
    ({"inputs": {"prompt": ""}}, "prompt"),
    ({"inputs": {}}, "prompt"),
    ({"inputs": {"prompt": "x" * 20_000}}, "prompt"),
    ({"inputs": {"prompt": "a", "messages": [["user", "a"]]}}, "prompt"),
    (GOOD | {"parameters": {"temperature": -1}}, "parameters.temperature"),
    (GOOD | {"parameters": {"stop": [""]}}, "parameters.stop"),
    (GOOD | {"parameters": {"_stream": "another's"}}, "parameters._stream"),
]


def predict(stack, ref, items):
    body = {"items": items, "parameters": {"max_new_tokens": 5}}
    return stack.http.post(f"/api/v1/models/{ref}/predict", json=body)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(("bad", "path"), BAD)
def test_bad_item_fails_alone(stack, letters, bad, path, place):
    items = [GOOD, GOOD]
    items.insert(place, bad)
    results = predict(stack, letters, items).json()["results"]
    error = results.pop(place)["error"]
    assert (error["code"], error["path"]) == ("invalid_input", path)
    expected = {"text": "abcab", "finish_reason": "length"}
    counts = {"prompt_tokens": 3, "generated_tokens": 5}
    assert [result["outputs"] for result in results] == [expected | counts] * 2


@pytest.mark.parametrize("route", ["predict", "stream"])
def test_request_of_only_bad_items_gets_their_status(stack, letters, route):
    body = {"items": [bad for bad, _ in BAD]}
    assert stack.http.post(f"/api/v1/models/{letters}/{route}", json=body).status_code == 422
    assert predict(stack, letters, [GOOD]).status_code == 200


def test_stored_request_generates(stack, letters):
    body = {"items": [{"inputs": {"messages": [["user", "hi$"]]}}]}
    location = stack.http.post(f"/api/v1/models/{letters}/requests", json=body).headers["location"]
    outputs = stack.http.get(f"{location}?wait=60").json()["results"][0]["outputs"]
    assert (outputs["text"], outputs["finish_reason"]) == ("user:hi", "eos_token")


def test_stream_has_each_items_tokens_and_then_the_results(stack, letters):
    items = [
        {"id": "wide", "inputs": {"prompt": "é🙂$"}},
        {"id": "bad", "inputs": {"prompt": "raise"}},
        {"id": "long", "inputs": {"prompt": "xyz"}, "parameters": {"max_new_tokens": 2500}},
    ]
    response = stack.http.post(f"/api/v1/models/{letters}/stream", json={"items": items})
    *tokens, done = read_events(response)
    texts = {item["id"]: [] for item in items}
    for token in tokens:
        texts[token["data"]["id"]].append(token["data"]["text"])
    assert texts["wide"] == ["", "é", "", "", "", "🙂", ""]
    assert "".join(texts["long"]) == repeated("xyz", 2500)
    assert done["event"] == "done"
    assert [result["status"] for result in done["data"]["results"]] == ["ok", "error", "ok"]


def test_failure_after_the_first_token_is_an_error_event(stack, letters):
    with streaming(stack, letters, "raise") as events:
        *tokens, last = events
    assert text_of(tokens) == "rai"
    assert (last["event"], last["data"]["error"]["code"]) == ("error", "model_error")


def test_stream_ends_at_its_deadline(stack, letters):
    with streaming(stack, letters, "slow", timeout_ms=3000, max_new_tokens=ENDLESS) as events:
        assert list(events)[-1]["data"]["error"]["code"] == "deadline_exceeded"


def test_short_request_overtakes_a_long_one(stack, letters):
    with streaming(stack, letters, "slow", max_new_tokens=ENDLESS) as events:
        next(events)
        assert predict(stack, letters, [GOOD]).status_code == 200
        assert next(events)["event"] == "token"


@pytest.mark.parametrize(("option", "value"), [("max_items", 1), ("across_keys", False)])
def test_hanging_up_frees_the_only_place_while_other_versions_run(stack, letters, option, value):
    single = register_letters(stack, f"letters-{option}", batching={option: value})
    with streaming(stack, single, "slow", max_new_tokens=ENDLESS) as events:
        next(events)
        assert stack.predict(single, {"prompt": "a$"}, timeout_ms=500).status_code == 504
        assert predict(stack, letters, [GOOD]).status_code == 200
    assert stack.predict(single, {"prompt": "a$"}, timeout_ms=60_000).status_code == 200


def test_a_declared_deadline_is_kept_though_it_equals_the_usual_default(stack):
    name = register_letters(stack, "letters-prompt", batching={"timeout_ms": 30_000})
    manager = {"Authorization": f"Bearer {stack.manage_key}"}
    version = stack.http.get(f"/api/v1/models/{name}/versions/1", headers=manager).json()
    assert version["config"]["batching"]["timeout_ms"] == 30_000


def test_resumed_stream_goes_on_with_the_same_sample(stack, letters):
    asked = {"max_new_tokens": 60, "temperature": 1}
    with streaming(stack, letters, "slow", **asked) as events:
        before = list(islice(events, 10))
    headers = {"Last-Event-ID": before[-1]["id"]}
    for _ in range(2):
        with streaming(stack, letters, "slow", headers, **asked) as events:
            *after, done = events
        assert len(before + after) == 60
        assert text_of(before + after) == done["data"]["results"][0]["outputs"]["text"]

    for prompt, other in (("slower", {}), ("slow", stack.manage_headers)):
        foreign = streaming(stack, letters, prompt, headers | other, **asked)
        with pytest.raises(AssertionError, match="no such stream"), foreign as events:
            next(events)


def test_streams_expire_and_tokens_are_counted(stack, letters):
    with streaming(stack, letters, "abc$") as events:
        list(events)
    with stack.redis_client() as redis:
        assert redis.keys("bl1:tokens:*")
        wait_until(
            lambda: all(
                redis.ttl(k) != -1 and redis.ttl(k) <= 60 for k in redis.keys("bl1:tokens:*")
            )
        )
    for line in (
        'batchline_tokens_total{kind="generated",model="letters",version="1"}',
        'batchline_first_token_seconds_count{model="letters",version="1"}',
        'batchline_tokens_per_second_count{model="letters",version="1"}',
    ):
        wait_until(lambda line=line: line in stack.http.get("/metrics").text, line)


def test_waiting_items_join_before_the_first_tick(stack):
    name = register_letters(stack, "letters-joined")

    def batch_size(part):
        start = f'batchline_batch_size_{part}{{model="{name}",version="1"}} '
        lines = stack.http.get("/metrics").text.splitlines()
        return sum(float(line.removeprefix(start)) for line in lines if line.startswith(start))

    stack.predict(name, *[{"prompt": "a"}] * 60, parameters={"max_new_tokens": 1})
    wait_until(lambda: batch_size("sum") == 60)
    assert batch_size("count") < 60
