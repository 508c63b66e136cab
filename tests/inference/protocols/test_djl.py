"""DJL Serving's routes, against a live server."""

import io

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from batchline.codecs.tensors import ndlist
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import DTYPES, object_array
from tests.support.models import linear

X = np.arange(8, dtype=np.float32).reshape(2, 4)
READERS = {
    "tensor/ndlist": lambda body: dict(ndlist.decode(body, Limits())),
    "tensor/npz": lambda body: np.load(io.BytesIO(body)),
    "tensor/safetensors": safetensors.numpy.load,
}


def saved(save, *arrays, **named):
    save(body := io.BytesIO(), *arrays, **named)
    return body.getvalue()


def post(served, model, body, content_type="", accept="*/*"):
    headers = {"Accept": accept} | ({"Content-Type": content_type} if content_type else {})
    return served.http.post(f"/predictions/{model}", content=body, headers=headers)


def tensors(response):
    assert response.status_code == 200, response.text
    return READERS[response.headers["content-type"]](response.content)


@pytest.mark.parametrize("x", [X, X[0]], ids=["two items", "one item"])
@pytest.mark.parametrize(
    ("write", "content_type", "accept", "reply_type"),
    [
        (lambda x: ndlist.encode([("x", x)]), "tensor/ndlist", "*/*", "tensor/ndlist"),
        (lambda x: ndlist.encode([(None, x)], True), "", "Tensor/NPZ", "tensor/npz"),
        (lambda x: saved(np.savez, x=x), "tensor/npz", "tensor/safetensors", "tensor/npz"),
        (lambda x: saved(np.savez_compressed, x), "", "*/*", "tensor/ndlist"),
        (lambda x: saved(np.save, x), "", "tensor/safetensors", "tensor/safetensors"),
        (
            lambda x: safetensors.numpy.save({"x": x}),
            "tensor/safetensors",
            "",
            "tensor/safetensors",
        ),
        (lambda x: str(x.tolist()), "application/json", "tensor/npz", "tensor/npz"),
    ],
)
def test_the_reply_follows_the_headers_and_the_rank(
    served, x, write, content_type, accept, reply_type
):
    response = post(served, "wire-linear", write(x), content_type, accept)
    assert response.headers["content-type"] == reply_type
    np.testing.assert_array_equal(tensors(response)["y"], linear(x), strict=True)


def test_unnamed_tensors_bind_by_position(served):
    body = saved(np.savez, np.float32([1, 2]), np.float32([10, 20]))
    assert tensors(post(served, "wire-pair/1", body))["sum"].tolist() == [11, 22]
    too_many = post(served, "wire-pair", saved(np.savez, 1, 2, 3))
    assert "at most 2 tensors (x, bias), got 3" in too_many.json()["message"]


def test_whole_tensors_pass_untouched(served):
    reply = tensors(post(served, "wire-whole", saved(np.save, X.reshape(4, 2))))
    assert reply["y"].tolist() == X.reshape(4, 2).T.tolist()
    assert post(served, "wire-whole", saved(np.save, X.reshape(2, 2, 2))).status_code == 400


@pytest.mark.parametrize(("python", "spelling"), [(True, b"\x04BOOL"), (False, b"\x07BOOLEAN")])
def test_booleans_come_back_in_the_dialect_of_the_request(served, python, spelling):
    response = post(served, "wire-echo", ndlist.encode([(None, np.array([True]))], python))
    assert spelling in response.content


@pytest.mark.parametrize(
    ("name", "array", "accept"),
    [
        ("bf16", np.ones(1, DTYPES["BF16"]), "tensor/npz"),
        ("string", object_array(["a"], [1]), "tensor/safetensors"),
        ("bytes", object_array(["a"], [1]), "tensor/ndlist"),
    ],
)
def test_a_format_that_cannot_carry_an_output_says_so(served, name, array, accept):
    response = post(served, "wire-echo", ndlist.encode([(name, array)]), accept=accept)
    assert response.status_code == 400
    assert f"cannot carry {name.upper()} exactly" in response.json()["message"]


def test_json_gets_json(served):
    for body in (X.tolist(), {"inputs": X.tolist()}, {"instances": X.tolist()}, {"x": X.tolist()}):
        response = served.http.post("/predictions/wire-linear", json=body)
        assert response.json() == {"predictions": linear(X).tolist()}
    response = post(served, "wire-pair", '{"inputs": 3}', "application/x-www-form-urlencoded")
    entries = [{"key": "sum", "value": 3}, {"key": "negative", "value": -3}]
    assert response.json() == {"predictions": entries}


def test_an_image_as_the_body_or_in_a_form(served):
    Image.new("RGB", (5, 7), (0, 255, 0)).save(png := io.BytesIO(), "PNG")
    form = {"data": {"model_name": "wire-image"}, "files": {"data": png.getvalue()}}
    for response in (
        post(served, "wire-image", png.getvalue()),
        served.http.post("/invocations", **form),
    ):
        assert response.json() == {"predictions": pytest.approx([0, 1, 0])}


def test_invocations_finds_its_model(served, signing_token):
    for options in (
        {"params": {"model_name": "wire-pair", "model_version": "1"}},
        {"headers": {"model_name": "wire-pair"}},
        {"headers": {"X-Amzn-SageMaker-Custom-Attributes": "a=1; model_name=wire-pair"}},
        {"headers": {"Authorization": f"Bearer {signing_token}"}},
    ):
        response = served.http.post("/invocations", json=[1], **options)
        assert response.headers["batchline-version"] == "wire-pair@1"
    form = {"model_name": "wire-pair", "data": "[1]"}
    assert served.http.post("/invocations", data=form).status_code == 200
    assert "model_name" in served.http.post("/invocations", json=[1]).json()["message"]


def test_errors_have_the_shape_of_djl(served):
    assert post(served, "no-such-model", "[1]").json() == {
        "code": 404,
        "type": "ModelNotFoundException",
        "message": "no model named 'no-such-model'; `batchline status` lists the models",
    }
    for body, content_type, message in (
        (saved(np.save, [1, 200]), "", "items[1].x: 200.0 is above"),
        (saved(np.savez, np.array([{}])), "", "pickle"),
        (b"", "", "not NDList, npy, npz, safetensors or JSON"),
        (b"junk", "multipart/form-data", "form cannot be read"),
    ):
        error = post(served, "wire-pair", body, content_type).json()
        assert error["code"] == 400
        assert message in error["message"]
