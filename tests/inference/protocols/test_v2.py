"""The Open Inference Protocol over HTTP, against a live server."""

import base64
import gzip
import io
import json

import httpx
import numpy as np
import pytest
from PIL import Image

from batchline.codecs.oip.rest import LENGTH_HEADER
from tests.support import wire
from tests.support.models import linear
from tests.support.processes import wait_until
from tests.support.wire import spec

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def infer(served, model, *inputs, **fields):
    return served.http.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})


def outputs(response):
    assert response.status_code == 200, response.text
    return {o["name"]: (o["shape"], o["data"]) for o in response.json()["outputs"]}


def refusal(response):
    assert response.headers["content-type"] == "application/json"
    return response.status_code, response.json()["error"]


@pytest.mark.parametrize("model", ["wire-linear", "wire-linear/versions/1", "wire-linear@live"])
@pytest.mark.parametrize("data", [X.tolist(), X.ravel().tolist()], ids=["nested", "flat"])
def test_json(served, model, data):
    response = infer(served, model, spec("x", "FP32", [2, 4], data=data), id="a", model_name="m")
    y = spec("y", "FP32", [2, 3], data=linear(X).ravel().tolist())
    assert response.json() == {
        "model_name": "wire-linear",
        "model_version": "1",
        "id": "a",
        "outputs": [y],
    }


def test_binary_beside_json_and_compressed(served):
    head = json.dumps(
        {
            "inputs": [
                spec("bias", "FP32", [2], data=[10, 20]),
                spec("x", "FP32", [2], parameters={"binary_data_size": 8}),
            ],
            "outputs": [
                {"name": "negative", "parameters": {"binary_data": False}},
                {"name": "sum"},
            ],
            "parameters": {"binary_data_output": True, "priority": 1, "tag": "not the model's"},
        }
    ).encode()
    response = served.http.post(
        "/v2/models/wire-pair/infer",
        content=gzip.compress(head + np.float32([1, 2]).tobytes()),
        headers={LENGTH_HEADER: str(len(head)), "Content-Encoding": "gzip"},
    )
    assert response.headers["content-encoding"] == "gzip"
    assert response.headers["content-type"] == "application/octet-stream"
    length = int(response.headers[LENGTH_HEADER])
    assert json.loads(response.content[:length])["outputs"] == [
        spec("negative", "FP32", [2], data=[-1, -2]),
        spec("sum", "FP32", [2], parameters={"binary_data_size": 8}),
    ]
    assert response.content[length:] == np.float32([11, 22]).tobytes()


def test_a_raw_request_is_one_item(served):
    path, headers = "/v2/models/wire-linear/infer", {LENGTH_HEADER: "0"}
    response = served.http.post(path, content=X[1].tobytes(), headers=headers)
    assert response.content[int(response.headers[LENGTH_HEADER]) :] == linear(X[1]).tobytes()


def test_more_items_than_a_batch_keep_their_order(served):
    values = np.linspace(20, 90, 500, dtype=np.float32)
    response = infer(served, "wire-pair", spec("x", "FP32", [500, 1], data=values.tolist()))
    shape, data = outputs(response)["negative"]
    assert shape == [500]
    np.testing.assert_array_equal(np.float32(data), -values)


def test_whole_tensors_gain_and_lose_no_axis(served):
    response = infer(served, "wire-whole", spec("x", "FP32", [3, 2], data=[1, 2, 3, 4, 5, 6]))
    assert outputs(response) == {"y": ([2, 3], [1, 3, 5, 2, 4, 6]), "total": ([2], [9, 12])}
    assert served.http.get("/v2/models/wire-whole").json()["inputs"] == [spec("x", "FP32", [-1, 2])]
    assert served.http.get("/v2/models/wire-whole/config").json()["max_batch_size"] == 0


def test_mlserver_content_types(served):
    base64_type = {"content_type": "base64"}
    response = infer(
        served,
        "wire-echo",
        spec("fp64", "FP64", [2, 1], data=[1.5, None]),
        spec("string", "BYTES", [2, 1], data=["a", "é"], parameters={"content_type": "str"}),
        spec("bytes", "BYTES", [2, 1], data=["/wAB", ""], parameters=base64_type),
        parameters={"content_type": "pd"},
        outputs=[
            {"name": "fp64"},
            {"name": "string"},
            {"name": "bytes", "parameters": base64_type},
        ],
    )
    assert response.json()["parameters"] == {"content_type": "pd"}
    assert response.json()["outputs"] == [
        spec("fp64", "FP64", [2, 1], data=[1.5, "NaN"]),
        spec("string", "BYTES", [2, 1], data=["a", "é"], parameters={"content_type": "str"}),
        spec("bytes", "BYTES", [2, 1], data=["/wAB", ""], parameters=base64_type),
    ]


def test_mlserver_may_call_an_only_input_anything(served):
    tensor = spec("input-0", "FP64", [2, 4], data=X.tolist())
    response = infer(served, "wire-linear", tensor, parameters={"content_type": "np"})
    assert outputs(response)["y"][1] == linear(X).ravel().tolist()
    assert "unknown name" in refusal(infer(served, "wire-linear", tensor))[1]


def test_json_does_not_pretend_to_carry_bytes(served):
    response = infer(served, "wire-echo", spec("bytes", "BYTES", [1, 1], data=[{"b64": "/w=="}]))
    assert "bytes: JSON cannot carry" in refusal(response)[1]


def test_an_image_is_base64_with_or_without_a_content_type(served):
    Image.new("RGB", (5, 7), (255, 0, 0)).save(png := io.BytesIO(), "PNG")
    data = [base64.b64encode(png.getvalue()).decode()]
    for parameters in ({}, {"content_type": "base64"}):
        image = spec("image", "BYTES", [1], data=data, parameters=parameters)
        assert outputs(infer(served, "wire-image", image))["y"][1] == pytest.approx([1, 0, 0])


@pytest.mark.parametrize(
    ("tensor", "fields", "status", "message"),
    [
        (spec("x", "FP32", [3], data=[1, "oops", 3]), {}, 400, "items[1].x: expected FP32"),
        (spec("x", "UINT8", [3], data=[1, 2, 256]), {}, 400, "items[2].x: 256 is outside"),
        (spec("x", "FP32", [3], data=[1, 13, 3]), {}, 500, "items[1]: ValueError: unlucky"),
        (spec("x", "FP32", [], data=[1]), {}, 400, "whose first axis counts items"),
        (spec("x", "FP32", [0], data=[]), {}, 400, "no items"),
        (spec("x", "FP32", [10_001], data=[0] * 10_001), {}, 413, "BATCHLINE_MAX_ITEMS"),
        (spec("z", "FP32", [], data=[1]), {}, 400, "z: unknown name"),
        (spec("x", "FP32", [1], data=[1]), {"outputs": [{"name": "y"}]}, 400, "unknown output"),
        (spec("x", "FP32", [1], data=[1]), {"parameters": {"scale": "a"}}, 400, "scale"),
        (spec("x", "FP32", [1], data=[1]), {"parameters": {"sequence_id": 1}}, 400, "sequences"),
    ],
)
def test_a_failure_names_its_place(served, tensor, fields, status, message):
    got, text = refusal(infer(served, "wire-pair", tensor, **fields))
    assert got == status
    assert message in text


def test_an_invalid_item_queues_nothing_of_its_request(served):
    served.hold.touch()
    try:
        # Queued, the 99 would hold the worker, and the next request would never be answered.
        bad = infer(served, "wire-pair", spec("x", "FP32", [2], data=[99, 101]))
        good = infer(served, "wire-pair", spec("x", "FP32", [1], data=[1]))
    finally:
        served.hold.unlink()
    assert refusal(bad) == (400, "items[1].x: 101.0 is above the maximum, 100")
    assert good.status_code == 200


def test_timeout_counts_microseconds(served):
    served.hold.touch()
    try:
        tensor = spec("x", "FP32", [1], data=[99])
        response = infer(served, "wire-pair", tensor, parameters={"timeout": 100_000})
    finally:
        served.hold.unlink()
    assert refusal(response)[0] == 504


def test_a_wrong_length_header(served):
    body, length = wire.v2_binary({"x": X})
    for value in ("-1", "many", str(length + 1), str(len(body) + 1)):
        headers = {LENGTH_HEADER: value}
        response = served.http.post("/v2/models/wire-linear/infer", content=body, headers=headers)
        assert refusal(response)[0] == 400


def test_metadata_and_config(served):
    assert served.http.get("/v2/models/wire-pair").json() == {
        "name": "wire-pair",
        "versions": ["1"],
        "platform": "python",
        "inputs": [spec("x", "FP32", [-1]), spec("bias", "FP32", [-1])],
        "outputs": [spec("sum", "FP32", [-1]), spec("negative", "FP32", [-1])],
    }
    scalars = served.http.get("/v2/models/wire-pair/config").json()
    assert (scalars["max_batch_size"], scalars["input"][0]["dims"]) == (0, [-1])
    inputs = served.http.get("/v2/models/wire-echo/config").json()["input"]
    assert {"name": "bytes", "data_type": "TYPE_STRING", "dims": [-1], "optional": True} in inputs
    assert served.http.get("/v2/models/wire-pair/ready").json()["ready"] is True
    assert refusal(served.http.get("/v2/models/wire-pair/versions/2/ready"))[0] == 404
    assert refusal(served.http.get("/v2/models/wire-pair/infer"))[0] == 405
    assert refusal(served.http.post("/v2/repository/models/wire-pair/unload"))[0] == 501


def test_statistics_count_items(served):
    def read():
        (entry,) = served.http.get("/v2/models/wire-linear/stats").json()["model_stats"]
        return entry["inference_count"], entry["inference_stats"]["queue"]["count"]

    succeeded, started = read()
    infer(served, "wire-linear", spec("x", "FP32", [2, 4], data=X.tolist()))
    assert read()[0] == succeeded + 2
    wait_until(lambda: read()[1] >= started + 2, "the worker's counts")


def test_only_health_needs_no_key(served):
    with httpx.Client(base_url=served.url, trust_env=False, timeout=90) as stranger:
        assert stranger.get("/v2/health/live").json()["live"] is True
        assert stranger.get("/v2/health/ready").json()["ready"] is True
        assert stranger.get("/").json() == {"status": "alive"}
        assert stranger.get("/", headers={"Accept": "text/html"}).headers["location"] == "/admin/"
        assert stranger.get("/ping").json() == {}
        for path in ("/v2", "/v2/models/stats", "/v2/models/wire-pair/ready", "/v1/models"):
            assert refusal(stranger.get(path))[0] == 401
        for path in (
            "/v2/models/m/infer",
            "/v1/models/m:predict",
            "/invocations",
            "/api/predict/m",
        ):
            assert stranger.post(path).status_code == 401


def test_a_key_sees_only_its_own_models(served, signing_token):
    headers = {"Authorization": f"Bearer {signing_token}"}
    assert served.http.post("/v2/repository/index", headers=headers).json() == [
        {"name": "wire-pair", "version": "1", "state": "READY", "reason": ""}
    ]
    statistics = served.http.get("/v2/models/stats", headers=headers).json()["model_stats"]
    assert [entry["name"] for entry in statistics] == ["wire-pair"]
    listed = served.http.get("/v1/models", headers=headers).json()
    assert listed["models"] == [model["id"] for model in listed["data"]] == ["wire-pair"]
    assert served.http.get("/ping", headers=headers).json() == {"wire-pair": {"status": "Healthy"}}
    for route in ("", "/ready", "/config", "/stats"):
        assert served.http.get(f"/v2/models/wire-linear{route}", headers=headers).status_code == 403
