"""Run by test_clients.py, in an environment that holds eas-prediction."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from eas_prediction import PredictClient, PredictException, TFRequest, TorchRequest

URL = os.environ["SERVER_URL"]


def connect(service="wire-pair", token=os.environ["SIGNING_TOKEN"], **options):
    client = PredictClient(URL, service, **options)
    client.set_token(token)
    client.set_timeout(60_000)
    client.init()
    return client


def request(shape, values, fetch=(), name="x", signature="serving_default"):
    message = TFRequest(signature)
    message.add_feed(name, shape, TFRequest.DT_FLOAT, values)
    for output in fetch:
        message.add_fetch(output)
    return message


def refusal(client, message):
    with pytest.raises(PredictException) as failure:
        client.predict(message)
    return failure.value.code, failure.value.message.decode()


def test_the_reply_mirrors_the_rank_of_a_signed_request():
    client = connect()
    one, two = client.predict(request([], [3])), client.predict(request([2], [1, 2]))
    assert (one.get_tensor_shape("negative"), one.get_values("negative")) == ([], [-3])
    assert (two.get_tensor_shape("negative"), two.get_values("negative")) == ([2], [-1, -2])


def test_each_of_many_requests_keeps_its_filter_and_its_failure():
    def call(number):
        fetch = [["sum"], ["negative"], [], ["nothing"]][number % 4]
        if fetch == ["nothing"]:
            assert "unknown output 'nothing'" in refusal(connect(), request([], [1], fetch))[1]
            return
        outputs = connect().predict(request([], [20 + number], fetch)).response.outputs
        expected = {"sum": [20 + number], "negative": [-20 - number]}
        got = {name: list(outputs[name].float_val) for name in outputs}
        assert got == {name: expected[name] for name in fetch or expected}

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(32)))


def test_bad_requests_get_a_message():
    client = connect()
    torch = TorchRequest()
    torch.add_feed(0, [1], TorchRequest.DT_FLOAT, [1])
    for message, cause in [
        (request([], [1], name="z"), "z: unknown name"),
        (request([3], [1]), "takes 3 values"),
        (request([], [1], signature="other"), "serves 'serving_default'"),
        (torch, "not a TorchRequest"),
    ]:
        status, text = refusal(client, message)
        assert status == 400
        assert cause in text


def test_a_token_signs_for_its_own_model_only():
    assert refusal(connect("wire-linear"), request([4], [1] * 4))[0] == 401
    assert refusal(connect(token="guess"), request([], [1]))[0] == 401
    assert refusal(connect(token=""), request([], [1]))[0] == 401


def test_a_custom_url_sends_an_ordinary_key():
    client = connect("", os.environ["SERVER_KEY"], custom_url=f"{URL}/api/predict/wire-echo@1")
    message = TFRequest("")
    message.add_feed("string", [2], TFRequest.DT_STRING, ["é".encode(), b""])
    message.add_feed("int64", [1], TFRequest.DT_INT64, [2**63 - 1])
    message.add_feed("bool", [1], TFRequest.DT_BOOL, [True])
    reply = client.predict(message)
    values = [list(reply.get_values(name)) for name in ("string", "int64", "bool")]
    assert values == [["é".encode(), b""], [2**63 - 1], [True]]
