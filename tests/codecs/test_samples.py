"""Payloads captured from other servers' own clients, where a folder of them is at hand."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest

from batchline.codecs import compression, eas
from batchline.codecs.oip import grpc, rest
from batchline.codecs.tensors import formats
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import DTYPES, FLOATS, object_array
from batchline.core.errors import BadRequest
from tests.support.wire import assert_same

FOLDER = Path(__file__).parents[3] / "shared" / "samples"
if not FOLDER.is_dir():
    pytest.skip("no folder of captured samples beside the repository", allow_module_level=True)
SAMPLES = json.loads((FOLDER / "index.json").read_text())["samples"]
LIMITS = Limits()


def decode(sample):
    body = (FOLDER / sample["file"]).read_bytes()
    headers = sample["headers"]
    match sample["format"]:
        case "v2-http-request":
            body = compression.decompress(body, headers.get("Content-Encoding", ""), LIMITS)
            length = headers.get(rest.LENGTH_HEADER)
            tensors = rest.read_request(body, length and int(length), LIMITS).tensors
        case "v2-grpc-request":
            tensors = grpc.UnreadInferRequest(body).read(LIMITS).tensors
        case "eas-request":
            request = eas.read_request(body, LIMITS)
            assert request.signature_name == sample["signature_name"]
            assert request.output_filter == sample["output_filter"]
            tensors = request.tensors
        case "eas-response":
            tensors = eas.read_tensors(eas.SCHEMA.PredictResponse.FromString(body).outputs, LIMITS)
        case _:
            return formats.read(body, "", LIMITS)
    return list(tensors.items())


def listed(tensor):
    if tensor["dtype"] == "BYTES":
        return object_array([base64.b64decode(v) for v in tensor["values"]], tensor["shape"])
    values = [float(v) if tensor["dtype"] in FLOATS else v for v in tensor["values"]]
    return np.array(values, DTYPES[tensor["dtype"]]).reshape(tensor["shape"])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["file"])
def test_sample_decodes_or_is_refused_as_listed(sample):
    if sample["expect"] == "reject":
        with pytest.raises(BadRequest):
            decode(sample)
        return
    got = decode(sample)
    expected = [(tensor["name"], listed(tensor)) for tensor in sample["tensors"]]
    if sample["file"] == "v2_mlserver_np.json":
        # The index calls this tensor input-0, but the payload itself says input-1.
        name = json.loads((FOLDER / sample["file"]).read_text())["inputs"][0]["name"]
        expected = [(name, expected[0][1])]
    if sample["format"].startswith(("eas", "safetensors")):
        got, expected = (sorted(pairs, key=lambda pair: pair[0]) for pairs in (got, expected))
    assert [name for name, _ in got] == [name for name, _ in expected]
    for (_, array), (_, wanted) in zip(got, expected, strict=True):
        assert_same(array, wanted)


@pytest.mark.parametrize("name", ["simple", "dtypes", "edge", "string"])
def test_ndlist_is_written_as_java_writes_it(name):
    body = (FOLDER / f"ndlist_java_{name}.ndlist").read_bytes()
    assert formats.ndlist.encode(formats.read(body, "", LIMITS)) == body


@pytest.mark.parametrize("name", ["simple", "dtypes", "edge", "bool", "none"])
def test_ndlist_is_written_as_python_writes_it(name):
    body = (FOLDER / f"ndlist_py_{name}.ndlist").read_bytes()
    dialect = formats.ndlist.is_python_dialect(body)
    assert formats.ndlist.encode(formats.read(body, "", LIMITS), dialect) == body


def test_signed_sample_verifies():
    (sample,) = [sample for sample in SAMPLES if "token" in sample]
    headers = sample["headers"]
    digest = eas.body_digest((FOLDER / sample["file"]).read_bytes())
    signed = digest, headers["Content-Type"], headers["Date"], sample["path"]
    assert eas.authorization(sample["token"], *signed) == headers["Authorization"]
