"""Every datatype and shape comes back from every format bit for bit, or is refused by name."""

import io
import json
import math

import numpy as np
import pytest
import safetensors.numpy as safetensors_library
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from batchline.codecs import eas, kserve_v1
from batchline.codecs.djl import tensor_json
from batchline.codecs.oip import common, grpc, rest
from batchline.codecs.tensors import binding, formats, json_tensors
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import DTYPES, TEXTS, datatype_of, object_array
from batchline.core.errors import BadRequest, BatchlineError
from tests.support import wire
from tests.support.wire import assert_same

LIMITS = Limits()
seeded = settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def arrays(draw, datatype):
    """Any bits at all, in C or Fortran order, with scalars and empty axes among the shapes."""
    shape = draw(st.lists(st.sampled_from([2, 1, 3, 0]), max_size=4))
    count = math.prod(shape)
    if datatype in TEXTS:
        element = st.text(max_size=6) if datatype == "STRING" else st.binary(max_size=6)
        if datatype == "DATETIME":
            element = st.sampled_from(["NaT", "2024-03-01", "9999-12-31T23:59:59.123456789-05:30"])
        array = object_array(draw(st.lists(element, min_size=count, max_size=count)), shape)
    else:
        size = count * DTYPES[datatype].itemsize
        data = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
        array = (data & 1 if datatype == "BOOL" else data).view(DTYPES[datatype]).reshape(shape)
    return array.T if draw(st.booleans()) else array


def through_list(form):
    def through(array, datatype):
        ((name, back),) = formats.read(formats.write({"é": array}, form), "", LIMITS)
        assert name == "é"
        return back

    return through


def through_v2(parameters, options):
    def through(array, datatype):
        request = common.InferRequest(None, {}, parameters, {"x": options})
        outputs = common.present(request, {"x": array}, True)
        ((body, length),) = rest.write_responses(request, [request.id], "m", 1, outputs)
        body = body.replace(b'"outputs"', b'"inputs" ', 1)
        return rest.read_request(body, length, LIMITS).tensors["x"]

    return through


def through_grpc(raw):
    def through(array, datatype):
        call = grpc.UnreadInferRequest(
            wire.v2_grpc({"x": array} if raw else {}).SerializeToString()
        )
        request = call.read(LIMITS)
        reply = call.response(request, "m", 1, common.present(request, {"x": array}, True))
        assert bool(reply.raw_output_contents) == (raw or datatype in ("FP16", "BF16"))
        again = wire.SCHEMA.ModelInferRequest(
            inputs=reply.outputs, raw_input_contents=reply.raw_output_contents
        )
        return grpc.UnreadInferRequest(again.SerializeToString()).read(LIMITS).tensors["x"]

    return through


def through_eas(array, datatype):
    return eas.read_request(wire.eas_request({"x": array}), LIMITS).tensors["x"]


def through_v1(rows):
    def through(array, datatype):
        version = wire.version_of([wire.spec("x", datatype, array.shape)])
        items = binding.bind_by_first_axis(version, {"x": np.stack([array, array])}, LIMITS)
        (value,) = json.loads(kserve_v1.write_response(items, version, rows)).values()
        body = json.dumps({"instances" if rows else "inputs": value}).encode()
        return binding.gather(kserve_v1.read_request(body, version, LIMITS)[0], True)["x"][1, ...]

    return through


def through_djl_json(array, datatype):
    version = wire.version_of([wire.spec("x", datatype, array.shape)])
    body = tensor_json.write_response({"x": array}, version).replace(b"predictions", b"inputs", 1)
    return binding.gather(*tensor_json.read_request(body, version, LIMITS))["x"]


# Each format, with the datatypes that it has no way to carry.
FORMATS = {
    "ndlist": (through_list(formats.NDLIST), {"BYTES"}),
    "npz": (through_list(formats.NPZ), {"BF16"}),
    "safetensors": (through_list(formats.SAFETENSORS), TEXTS),
    "v2-json": (through_v2({}, {"content_type": "base64"}), ()),
    "v2-binary": (through_v2({"binary_data_output": True}, {}), ()),
    "grpc-raw": (through_grpc(raw=True), ()),
    "grpc-typed": (through_grpc(raw=False), ()),
    "eas": (through_eas, {"UINT32", "UINT64"}),
    "v1-rows": (through_v1(rows=True), ()),
    "v1-columns": (through_v1(rows=False), ()),
    "djl-json": (through_djl_json, ()),
}


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("datatype", DTYPES)
@seeded
@given(data=st.data())
def test_round_trip(datatype, data):
    array = data.draw(arrays(datatype))
    ends_in_nul = datatype in TEXTS and any(e[-1:] in ("\0", b"\0") for e in array.flat)
    for form, (through, refused) in FORMATS.items():
        if datatype_of(array) in refused or (form == "npz" and ends_in_nul):
            with pytest.raises(BadRequest, match="cannot carry"):
                through(array, datatype)
        else:
            assert_same(through(array, datatype), array)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("datatype", sorted(DTYPES.keys() - {"BF16", *TEXTS}))
@seeded
@given(data=st.data())
def test_numpy_and_the_safetensors_library_agree(datatype, data):
    tensors = {"small": np.arange(3, dtype=np.int8), "file": data.draw(arrays(datatype))}
    expected = tensors["file"]
    ours = formats.write(tensors, formats.NPZ)
    assert_same(np.load(io.BytesIO(ours))["file"], expected)
    ours = formats.write(tensors, formats.SAFETENSORS)
    assert_same(safetensors_library.load(ours)["file"], expected)

    theirs = safetensors_library.save({name: a.copy(order="C") for name, a in tensors.items()})
    assert_same(dict(formats.read(theirs, "", LIMITS))["file"], expected)
    for save in (np.save, np.savez, np.savez_compressed):
        for array in (expected, expected.astype(expected.dtype.newbyteorder())):
            save(body := io.BytesIO(), array)
            ((name, back),) = formats.read(body.getvalue(), "", LIMITS)
            assert name is None
            assert_same(back, expected)


def test_v2_json_is_strict_and_spells_out_what_is_not_finite():
    request = common.InferRequest("a", {}, {}, {})
    outputs = common.present(request, {"y": np.array([[np.nan, -np.inf, 0.5]], np.float32)}, True)
    ((body, _),) = rest.write_responses(request, [request.id], "m", 3, outputs)
    assert body == json_tensors.encode(
        {
            "model_name": "m",
            "model_version": "3",
            "id": "a",
            "outputs": [
                {
                    "name": "y",
                    "datatype": "FP32",
                    "shape": [1, 3],
                    "data": ["NaN", "-Infinity", 0.5],
                }
            ],
        }
    )


@pytest.mark.parametrize(
    ("tensor", "data", "joins"),
    [
        ({"datatype": "FP32", "shape": [2, 2]}, [[1, 2, 3, 4], [5, 6, 7, "NaN"]], True),
        ({"datatype": "FP32", "shape": [2, 2]}, [[[1, 2], [3, 4]], [[5, 6], [7, 8]]], True),
        ({"datatype": "BYTES", "shape": [1]}, [["Biscoe"], ["[,]"]], True),
        ({"datatype": "BOOL", "shape": [1, 1]}, [[True], [False]], True),
        ({"datatype": "FP32", "shape": [1, 2]}, [[1], [2, 3, 4]], False),
        ({"datatype": "BYTES", "shape": [1, 2]}, [["a"], ["b", "c", "d"]], False),
        ({"datatype": "FP32", "shape": [2, 3]}, [[[1, 2], [3, 4], [5, 6]]] * 2, False),
        ({"datatype": "INT8", "shape": [1]}, [[1], [128]], False),
    ],
)
def test_joined_v2_requests_hold_what_each_does_alone_or_are_refused(tensor, data, joins):
    bodies = [json.dumps({"inputs": [tensor | {"name": "x", "data": d}]}).encode() for d in data]
    pieces = [rest.read_piece(body, None) for body in bodies]
    if not joins:
        with pytest.raises(BatchlineError):
            rest.join_pieces(pieces, Limits())
        return
    alone = [rest.read_request(body, None, Limits()).tensors["x"] for body in bodies]
    joined = rest.join_pieces(pieces, Limits()).tensors["x"]
    np.testing.assert_array_equal(joined, np.concatenate(alone), strict=True)
