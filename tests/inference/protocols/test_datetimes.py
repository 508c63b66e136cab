"""A DATETIME keeps its offset and its digits through a worker, on each protocol."""

import numpy as np
import pytest
from jsonschema import Draft202012Validator

from batchline.codecs import eas
from batchline.codecs.oip.schema import SCHEMA
from batchline.codecs.tensors import ndlist
from batchline.core.data.limits import Limits
from batchline.core.data.signature import TensorSpec
from inference.openapi.tensors import inputs_schema
from tests.inference.protocols.test_grpc import Stub
from tests.support import wire

SENT = ["2024-03-01 10:00:00.123456789+05:30", "1500-01-01", "NaT"]
KEPT = ["2024-03-01T10:00:00.123456789+05:30", "1500-01-01", "NaT"]


def test_native_json_fails_only_the_item_with_a_bad_date(served):
    items = [{"inputs": {"datetime": cells}} for cells in (SENT, ["2023-02-29"])]
    reply = served.http.post("/api/v1/models/wire-echo/predict", json={"items": items})
    good, bad = reply.json()["results"]
    assert good["outputs"] == {"datetime": KEPT}
    assert (bad["error"]["code"], bad["error"]["path"]) == ("invalid_input", "datetime")


@pytest.mark.parametrize("datatype", ["BYTES", "DATETIME"])
def test_v2(served, datatype):
    sent = {"name": "datetime", "datatype": datatype, "shape": [1, 3]}
    reply = served.http.post("/v2/models/wire-echo/infer", json={"inputs": [sent | {"data": SENT}]})
    described = {"datatype": "BYTES", "parameters": {"content_type": "datetime"}}
    assert reply.json()["outputs"] == [sent | described | {"data": KEPT}]

    contents = {"bytes_contents": [text.encode() for text in SENT]}
    request = SCHEMA.ModelInferRequest(
        model_name="wire-echo", inputs=[sent | {"contents": contents}]
    )
    stub = Stub(served.grpc, served.key)
    with stub.channel:
        (output,) = stub.call("ModelInfer", request).outputs
    assert [text.decode() for text in output.contents.bytes_contents] == KEPT


def test_v1_djl_and_eas(served):
    reply = served.http.post("/v1/models/wire-echo:predict", json={"inputs": {"datetime": [SENT]}})
    assert reply.json() == {"outputs": {"datetime": [KEPT]}}

    sent = np.array(SENT, object)
    reply = served.http.post(
        "/predictions/wire-echo",
        content=ndlist.encode([("datetime", sent)]),
        headers={"Content-Type": "tensor/ndlist"},
    )
    assert ndlist.decode(reply.content, Limits())[0][1].tolist() == KEPT

    body = wire.eas_request({"datetime": sent[np.newaxis]})
    reply = served.http.post("/api/predict/wire-echo", content=body)
    output = eas.SCHEMA.PredictResponse.FromString(reply.content).outputs["datetime"]
    assert [text.decode() for text in output.string_val] == KEPT


def test_the_schema_takes_what_the_server_takes_and_gives():
    schema = Draft202012Validator(inputs_schema([TensorSpec("at", "DATETIME", ())]))
    assert all(schema.is_valid({"at": text}) for text in (*SENT, *KEPT))
    assert not any(schema.is_valid({"at": cell}) for cell in ("1 March", 1709287200, None))
