"""KServe v1 and TensorFlow Serving's REST API, against a live server."""

import base64
import io

import pytest
from PIL import Image

from tests.support.models import linear

ROWS = [[1, 2, 3, 4], [5, 6, 7, 8]]
WHOLE = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("model", "body", "reply"),
    [
        ("wire-linear", {"instances": ROWS}, {"predictions": linear(ROWS).tolist()}),
        ("wire-linear/versions/1", {"inputs": ROWS}, {"outputs": linear(ROWS).tolist()}),
        (
            "wire-linear/labels/live",
            {"instances": [{"x": row} for row in ROWS], "signature_name": "serving_default"},
            {"predictions": linear(ROWS).tolist()},
        ),
        (
            "wire-pair@1",
            {"inputs": {"x": [[1], [2]], "bias": [10, None]}, "parameters": {"scale": 2}},
            {"outputs": {"sum": [22, 4], "negative": [-1, -2]}},
        ),
        (
            "wire-echo",
            {"instances": [{"int64": [2**63 - 1]}, {"string": ["a", {"b64": "w6k="}]}]},
            {"predictions": [{"int64": [2**63 - 1]}, {"string": ["a", "é"]}]},
        ),
        (
            "wire-echo",
            {"inputs": {"bytes": [["a", {"b64": "/w=="}]]}},
            {"outputs": {"bytes": [[{"b64": "YQ=="}, {"b64": "/w=="}]]}},
        ),
        ("wire-whole", {"inputs": [[1, 2]]}, {"outputs": {"y": [[1], [2]], "total": [1, 2]}}),
        (
            "wire-whole",
            {"instances": [{"x": row} for row in WHOLE]},
            {"predictions": [{"y": [1, 3], "total": 4}, {"y": [2, 4], "total": 6}]},
        ),
    ],
)
def test_predict(served, model, body, reply):
    response = served.http.post(f"/v1/models/{model}:predict", json=body)
    assert response.json() == reply
    assert response.headers["batchline-version"].endswith("@1")


def test_curl_labels_json_a_form_and_nan_may_be_bare(served):
    response = served.http.post(
        "/v1/models/wire-echo:predict",
        content='{"instances": [{"fp32": [NaN, -Infinity]}]}',
        headers={"Content-Type": "application/x-www-form-urlencoded"},
    )
    assert response.json() == {"predictions": [{"fp32": ["NaN", "-Infinity"]}]}


def test_each_way_to_write_an_image(served):
    Image.new("RGB", (5, 7), (0, 0, 255)).save(png := io.BytesIO(), "PNG")
    text = base64.b64encode(png.getvalue()).decode()
    instances = [{"b64": text}, {"image": {"b64": text}}, text]
    response = served.http.post("/v1/models/wire-image:predict", json={"instances": instances})
    assert response.json()["predictions"] == [pytest.approx([0, 0, 1])] * 3


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("wire-linear", {"instances": [ROWS[0], [1]]}, "items[1].x: expected shape [4], got [1]"),
        ("wire-linear", {"instances": ROWS, "inputs": ROWS}, "either"),
        ("wire-linear", {}, "either"),
        ("wire-linear", {"instances": []}, "no items"),
        ("wire-linear", {"instances": {"x": ROWS}}, "instances: expected a list"),
        ("wire-linear", {"inputs": ROWS, "signature_name": "other"}, "signature_name"),
        ("wire-pair", {"inputs": {"x": [1, 2], "bias": [1]}}, "first axis"),
        ("wire-echo", {"instances": [[1]]}, "name them in an object"),
        ("wire-echo", {"inputs": {"int8": [[1], [2, 3]]}}, "int8: one tensor cannot hold"),
        ("wire-image", {"instances": [{"b64": "AAAA"}]}, "items[0].image"),
    ],
)
def test_refusals(served, model, body, message):
    response = served.http.post(f"/v1/models/{model}:predict", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_status_and_metadata(served):
    status = served.http.get("/v1/models/wire-linear").json()
    assert status["ready"] is True
    assert status["model_version_status"][0]["state"] == "AVAILABLE"
    metadata = served.http.get("/v1/models/wire-linear/metadata").json()["metadata"]
    x = metadata["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
    assert x["dtype"] == "DT_FLOAT"
    assert [axis["size"] for axis in x["tensor_shape"]["dim"]] == ["-1", "4"]
    assert served.http.get("/v1/models/no-such-model").status_code == 404
    assert served.http.post("/v1/models/wire-linear:explain").status_code == 501


@pytest.mark.parametrize("path", ["/v1/models/a/b:predict", "/v1/model/a", "/v2/models/a/b/c"])
def test_an_unknown_path_gets_a_json_error(served, path):
    response = served.http.get(path)
    assert (response.status_code, response.json()) == (404, {"error": f"no route {path!r}"})
    assert "text/html" in served.http.get("/no-such-page").headers["content-type"]
