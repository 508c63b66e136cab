"""EAS's route, against a live server. The official client's checks are in test_clients.py."""

import time
from email.utils import formatdate

import numpy as np
import pytest

from batchline.codecs import eas
from batchline.core.data.limits import Limits
from tests.support.wire import eas_request

PATH = "/api/predict/wire-pair"
BODY = eas_request({"x": np.float32(3)})


def outputs(response):
    assert response.status_code == 200, response.text
    entries = eas.SCHEMA.PredictResponse.FromString(response.content).outputs
    return {name: array.tolist() for name, array in eas.read_tensors(entries, Limits()).items()}


def signed(token, path=PATH, age=0):
    digest, date = eas.body_digest(BODY), formatdate(time.time() - age, usegmt=True)
    header = eas.authorization(token, digest, "", date, path)
    return {"Authorization": header, "Content-MD5": digest, "Date": date}


def test_keys_reach_the_models_own_tensor_names_and_the_filter_holds(served):
    body = eas_request({"x": np.float32([1, 2]), "bias": np.int32([5, 6])}, output_filter=["sum"])
    assert outputs(served.http.post(PATH, content=body)) == {"sum": [6, 8]}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (eas_request({"z": np.float32(1)}), 400, "items[0].z: unknown name"),
        (eas_request({"x": np.float32(1)}, output_filter=["y"]), 400, "unknown output 'y'"),
        (eas_request({"x": np.array(["a"], object)}), 400, "items[0].x: expected FP32"),
        (eas_request({"x": np.float32([1, 13])}), 500, "items[1]: ValueError: unlucky"),
        (b"\xff\xff", 400, "not protobuf"),
    ],
    ids=range(5),
)
def test_a_failure_is_plain_text(served, body, status, message):
    response = served.http.post(PATH, content=body)
    assert response.status_code == status
    assert message in response.text


def test_an_output_that_eas_has_no_type_for_is_refused(served):
    body = eas_request({"uint64": np.int64([1])}, output_filter=["uint64"])
    response = served.http.post("/api/predict/wire-echo", content=body)
    assert "uint64: EAS protobuf cannot carry UINT64" in response.text


def test_a_signature_covers_the_body_the_path_and_the_date(served, signing_token):
    good = signed(signing_token)
    assert outputs(served.http.post(PATH, content=BODY, headers=good))["negative"] == -3
    other = "/api/predict/wire-linear"
    for path, body, headers in (
        (PATH, eas_request({"x": np.float32(4)}), good),
        (f"{PATH}@1", BODY, good),
        (other, BODY, signed(signing_token, other)),
        (PATH, BODY, signed(served.key)),
        (PATH, BODY, signed(signing_token, age=16 * 3600)),
        (PATH, BODY, good | {"Date": "soon"}),
    ):
        assert served.http.post(path, content=body, headers=headers).status_code == 401


def test_a_signing_key_works_from_its_creation_to_its_revocation(stack, served):
    created = stack.cli("key", "create", "wire-brief", "--signing", "--model", "wire-pair")
    headers = signed(token := created.stdout.strip())
    assert served.http.post(PATH, content=BODY, headers=headers).status_code == 200
    stack.cli("key", "revoke", "wire-brief")
    assert served.http.post(PATH, content=BODY, headers=headers).status_code == 401
    files = [file for file in stack.home.iterdir() if file.is_file()]
    assert not any(token.encode() in file.read_bytes() for file in files)
