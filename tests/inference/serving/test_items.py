"""Each item is checked, run and answered alone."""

import base64
import json
import time

import psutil
import pytest

from batchline.core.data.tensors import DTYPES, INTEGER_RANGES
from tests.support import models
from tests.support.models import tensor
from tests.support.probe import EXTRA_ROW, HELD, RAISES, background, results

EXTREMES = {
    **{name: list(limits) for name, limits in INTEGER_RANGES.items()},
    "BOOL": [True, False],
    "FP16": [65504.0, -0.5],
    "BF16": [3.3895313892515355e38, 1.0078125],
    "FP32": [3.4028235e38, 1e-45],
    "FP64": [1.7976931348623157e308, 5e-324],
    "STRING": ["", "naïve 😀\0"],
    "BYTES": [{"b64": ""}, {"b64": base64.b64encode(b"\xff\0\0").decode()}],
}


@pytest.fixture(scope="module")
def echo(stack, tmp_path_factory):
    """Gives back any of its inputs, one for each datatype, each of any length."""
    specs = [tensor(name.lower(), name, [-1], optional=True) for name in DTYPES]
    specs.append(tensor("grid", "FP32", [-1, -1], optional=True))
    source = models.python_model(tmp_path_factory.mktemp("echo"), "return inputs")
    config = {"signature": {"inputs": specs, "outputs": specs}}
    return stack.register("every-datatype", source, config, trust_code=True)


@pytest.fixture(scope="module")
def many(stack, tmp_path_factory):
    """Several outputs, a bounded input with a default, and a parameter."""
    predict = """
        with np.errstate(all="ignore"):
            y = np.log(x) * parameters.get("scale", 1)
        boxes = np.zeros((len(x), 0, 4), np.float32)
        return {"y": y, "z": inputs["bias"] + 200, "boxes": boxes}
    """
    signature = {
        "inputs": [tensor("x"), tensor("bias", "INT64", min=0, max=100, default=7)],
        "outputs": [tensor("y"), tensor("z", "UINT8"), tensor("boxes", "FP32", [-1, 4])],
    }
    source = models.python_model(tmp_path_factory.mktemp("many"), predict, parameters=True)
    return stack.register("many-outputs", source, {"signature": signature}, trust_code=True)


def in_one_batch(probe, *calls):
    """The responses to calls to the probe that all wait in its queue before it sees any."""
    probe.hold()
    futures = queued_up(probe.stack, calls, ahead=1)
    probe.release()
    return [future.result() for future in futures]


def in_one_claim(stack, *calls):
    """The same for any model. The worker's engine is stopped meanwhile."""
    [worker] = stack.http.get("/api/v1/status").json()["workers"]
    [engine] = psutil.Process(worker["pid"]).children()
    engine.suspend()
    try:
        # A claim that it has sent ahead still runs, once its wait ends.
        time.sleep(0.5)
        futures = queued_up(stack, calls, ahead=0)
    finally:
        engine.resume()
    return [future.result() for future in futures]


def queued_up(stack, calls, ahead):
    futures = [background(call) for call in calls]

    def waiting():
        return sum(q["items"] for q in stack.http.get("/api/v1/status").json()["queues"])

    while waiting() < ahead + sum(not future.done() for future in futures):
        pass
    return futures


def strict(response):
    return json.loads(response.text, parse_constant=pytest.fail)


def test_good_bad_good_gives_ok_error_ok(stack, probe):
    items = [{"id": "a", "inputs": {"x": 3}}, {"inputs": {"x": "oops"}}, {"inputs": {"x": 4}}]
    response = stack.http.post("/api/v1/models/probe/predict/", json={"items": items})
    reply = response.json()
    assert response.status_code == 200
    assert len(reply.pop("id")) == 32
    error = {
        "code": "invalid_input",
        "path": "x",
        "message": "expected INT64 of shape [], got a string",
    }
    assert reply == {
        "model": "probe",
        "version": 1,
        "status": "done",
        "errors": 1,
        "results": [
            {"id": "a", "status": "ok", "outputs": {"y": 6}},
            {"id": "1", "status": "error", "error": error},
            {"id": "2", "status": "ok", "outputs": {"y": 8}},
        ],
    }


def test_an_item_that_makes_the_model_raise_fails_alone_and_quotes_no_neighbour(probe):
    calls = [lambda value=value: probe.predict(value) for value in (771, RAISES, 773)]
    first, bad, last = in_one_batch(probe, *calls)
    assert sorted(probe.calls[1]) == [RAISES, 771, 773]
    assert (results(first), results(last)) == ([1542], [1546])
    assert bad.status_code == 500
    assert bad.json()["results"][0]["error"] == {
        "code": "model_error",
        "message": "ValueError: cannot take [15]",
    }


def test_a_bad_request_does_not_stop_the_next(probe):
    assert [results(probe.predict(x)) for x in (3, None, 4)] == [[6], ["invalid_input"], [8]]


def test_callers_that_share_a_batch_get_their_own_rows(probe):
    sent = [[30], [41, 40], [50]]
    responses = in_one_batch(
        probe, *(lambda values=values: probe.predict(*values) for values in sent)
    )
    assert [len(call) for call in probe.calls] == [1, 4]
    assert [results(response) for response in responses] == [[60], [82, 80], [100]]


def test_a_request_larger_than_a_batch_keeps_its_order(probe):
    values = list(range(1000, 100, -1))
    assert results(probe.predict(*values)) == [value * 2 for value in values]
    assert max(map(len, probe.calls)) == 64


def test_a_row_too_many_is_never_paired_by_guessing(probe):
    response = probe.predict(3, EXTRA_ROW, 4)
    assert results(response) == [6, "invalid_output", 8]
    assert "2 rows for 1 item" in response.json()["results"][1]["error"]["message"]


def test_a_model_whose_rows_affect_each_other_runs_one_item_at_a_time(stack, tmp_path):
    source = models.python_model(tmp_path, 'return {"y": x - x.mean()}')
    ref = stack.register("centred", source, models.config(), trust_code=True)
    assert results(stack.predict(ref, {"x": 1}, {"x": 5}, {"x": 9})) == [0, 0, 0]


def test_each_request_keeps_its_own_outputs_and_parameters(stack, many):
    options = [{"outputs": ["y"]}, {"outputs": ["z"]}, {}, {"parameters": {"scale": 2}}]
    calls = [lambda more=more: stack.predict(many, {"x": 2}, **more) for more in options]
    together = [response.json()["results"] for response in in_one_claim(stack, *calls)]
    assert together == [call().json()["results"] for call in calls]
    assert [result["outputs"] for [result] in together] == [
        {"y": 0.6931472},
        {"z": 207},
        {"y": 0.6931472, "z": 207, "boxes": []},
        {"y": 1.3862944, "z": 207, "boxes": []},
    ]


def test_every_datatype_comes_back_exactly_on_both_routes(stack, echo):
    inputs = {name.lower(): values for name, values in EXTREMES.items()}
    assert strict(stack.predict(echo, inputs))["results"][0]["outputs"] == inputs
    body = {"items": [{"inputs": inputs}]}
    location = stack.http.post(f"/api/v1/models/{echo}/requests", json=body).headers["Location"]
    assert strict(stack.http.get(f"{location}?wait=60"))["results"][0]["outputs"] == inputs


def test_integers_never_wrap(stack, echo):
    response = stack.predict(echo, *({"uint8": [x]} for x in (255, 256, -1, 1.5, True, 2.0)))
    said = [r.get("outputs") or r["error"]["message"] for r in response.json()["results"]]
    assert said == [
        {"uint8": [255]},
        "256 is outside the range of UINT8, 0 to 255",
        "-1 is outside the range of UINT8, 0 to 255",
        "expected UINT8, got 1.5, not a whole number",
        "expected UINT8 of shape [-1], got a boolean",
        {"uint8": [2]},
    ]


def test_defaults_bounds_and_an_output_that_does_not_fit(stack, many):
    response = stack.predict(many, *({"x": 1, "bias": bias} for bias in (None, 55, 57, 101)))
    said = [r["outputs"]["z"] if "outputs" in r else r["error"] for r in response.json()["results"]]
    assert said[:2] == [207, 255]
    assert [(error["code"], error["message"]) for error in said[2:]] == [
        ("invalid_output", "257 is outside the range of UINT8, 0 to 255"),
        ("invalid_input", "101 is above the maximum, 100"),
    ]


def test_a_large_integer_stays_exact_beside_a_float(stack, echo):
    response = stack.predict(
        echo, {"int64": [2**53 + 1]}, {"int64": [2**53 + 1, 2.0]}, {"int64": [None]}
    )
    outputs = [result.get("outputs") for result in response.json()["results"]]
    assert outputs == [{"int64": [2**53 + 1]}, {"int64": [2**53 + 1, 2]}, None]


def test_non_finite_numbers_are_spelled_out(stack, many):
    response = stack.predict(many, *({"x": x} for x in (1, 0, -1, "Infinity")))
    outputs = [result["outputs"]["y"] for result in strict(response)["results"]]
    assert outputs == [0, "-Infinity", "NaN", "Infinity"]


def test_ragged_items_are_unchanged_by_each_other(stack, echo):
    sent = [[1, 2], [3], [4, 5, 6]]
    calls = [lambda values=values: stack.predict(echo, {"fp32": values}) for values in sent]
    responses = in_one_claim(stack, *calls)
    assert [r.json()["results"][0]["outputs"]["fp32"] for r in responses] == sent
    together = stack.predict(echo, *({"fp32": values} for values in sent))
    assert [result["outputs"]["fp32"] for result in together.json()["results"]] == sent
    assert results(stack.predict(echo, {"grid": [[1], [2, 3]]})) == ["invalid_input"]


def test_a_tensor_large_enough_to_travel_apart_comes_back_whole(stack, echo):
    sent = [{"int32": list(range(start, start + 40_000))} for start in (0, 7)]
    assert [result["outputs"] for result in stack.predict(echo, *sent).json()["results"]] == sent
    assert not stack.redis_client().keys("*blob*")


@pytest.mark.parametrize("route", ["predict", "requests", "validate"])
def test_a_request_with_no_valid_item_queues_nothing(probe, route):
    assert probe.post(route).json()["error"]["code"] == "bad_request"
    response = probe.post(route, "a", [1])
    assert (response.status_code, results(response)) == (422, ["invalid_input"] * 2)
    assert results(probe.predict(3)) == [6]
    assert probe.seen == [3]


def test_validate_runs_nothing(probe):
    response = probe.post("validate", HELD, "a")
    assert response.status_code == 200
    assert [result["status"] for result in response.json()["results"]] == ["ok", "error"]
    assert "outputs" not in response.text
    assert probe.queued() == 0


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ('{"items": [{"inputs": {"x": 1', 400, "not valid JSON"),
        ("", 400, "empty"),
        ("x=1", 400, "expected JSON"),
        ('{"items": [{"inputs": {"z": 1}}]}', 422, "unknown name; expected x"),
        ('{"items": [{"id": "1", "inputs": {}}, {"inputs": {}}]}', 400, "items[1].id"),
        ('{"items": [{"inputs": {"x": ' + "[" * 400_000 + "]" * 400_000 + "}}]}", 400, "nested"),
        ('{"items": [{"inputs": {"x": ' + "[" * 10**6 + "]" * 10**6 + "}}]}", 400, "nested"),
        ('{"items": [{"inputs": {"x": ' + "[" * 50 + "]" * 50 + "}}]}", 422, "more than 40 deep"),
        ('{"items": [{"inputs": {"x": 1}}], "outputs": ["q"]}', 400, "unknown output 'q'"),
        ('{"items": [{"inputs": {"x": 1}}], "timeout_ms": 0}', 400, "timeout_ms"),
        ('{"items": [{"inputs": {"x": 1}}], "timeout_ms": 1500.5}', 400, "timeout_ms"),
        ('{"items": [{"inputs": {"x": 4}}], "timeout_ms": 15000.0}', 200, '"y":8'),
        ('{"items": [{"inputs": {"x": 1}}], "output": ["y"]}', 400, "unknown key"),
        ('{"items": [{"inputs": {"x": 1}, "parameters": {"k": 1}}]}', 422, "parameters.k"),
        ('{"items": [{"inputs": {"x": 1e999999999}}]}', 422, "outside the range"),
        ('{"items": [7, {"inputs": {"x": 1}}]}', 200, "expected an object"),
        ('\ufeff {"items": [{"inputs": {"x": 4}}]}', 200, '"y":8'),
        ('{"items": [' + '{"inputs": {"x": 1}},' * 10_000 + '{"inputs": {}}]}', 413, "10001 items"),
    ],
    ids=lambda value: str(value)[:24],
)
@pytest.mark.parametrize("label", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_a_bad_body_is_answered_with_its_cause(stack, probe, body, label, status, said):
    response = stack.http.post("/api/v1/models/probe/predict", content=body, headers=label)
    assert (response.status_code, said in response.text) == (status, True), response.text
