"""Requests in other servers' formats, and versions to read them against."""

import json

import numpy as np

from batchline.codecs import eas
from batchline.codecs.oip.common import wire_datatype
from batchline.codecs.oip.schema import SCHEMA
from batchline.codecs.tensors.elements import as_bytes, to_bytes
from batchline.core.config.version_config import parse_config
from batchline.core.data.tensors import datatype_of
from batchline.core.versions import InspectionResult, Version


def spec(name, datatype="FP32", shape=(), **more):
    return {"name": name, "datatype": datatype, "shape": list(shape), **more}


def version_of(inputs, outputs=None, **config):
    echoed = [entry | {"default": None} for entry in inputs]
    signature = {"inputs": inputs, "outputs": outputs or echoed}
    config = parse_config({"signature": signature, **config})
    return Version("uid", "m", 1, config, InspectionResult(caller_signature=config.signature))


def described(name, array):
    return {"name": name, "datatype": wire_datatype(datatype_of(array)), "shape": list(array.shape)}


def v2_json(tensors, **fields):
    inputs = [described(name, a) | {"data": _plain(a)} for name, a in tensors.items()]
    return json.dumps({"inputs": inputs, **fields}).encode()


def v2_binary(tensors, **fields):
    """The body and the length of its JSON."""
    blobs = [to_bytes(array) for array in tensors.values()]
    inputs = [
        described(name, array) | {"parameters": {"binary_data_size": len(blob)}}
        for (name, array), blob in zip(tensors.items(), blobs, strict=True)
    ]
    head = json.dumps({"inputs": inputs, **fields}).encode()
    return head + b"".join(blobs), len(head)


def v2_grpc(tensors, **fields):
    return SCHEMA.ModelInferRequest(
        inputs=[described(name, array) for name, array in tensors.items()],
        raw_input_contents=[to_bytes(array) for array in tensors.values()],
        **fields,
    )


def eas_request(tensors, **fields):
    message = eas.SCHEMA.PredictRequest(**fields)
    eas.write_tensors(message.inputs, tensors)
    return message.SerializeToString()


def assert_same(got, expected):
    """Equal in shape, type and every bit, except that text may be str or bytes, and NaN any NaN."""
    assert got.shape == expected.shape
    assert got.dtype == expected.dtype
    if got.dtype == object:
        assert as_bytes(got) == as_bytes(expected)
    else:
        assert list(map(repr, _plain(got))) == list(map(repr, _plain(expected)))


def _plain(array):
    if array.dtype.kind in "fV":
        array = array.astype(np.float64)
    return array.ravel().tolist()
