"""Bytes that lie about their size or type get a message, and cost no memory."""

import gzip
import io
import json
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

from batchline.codecs import compression, eas
from batchline.codecs.oip import grpc as oip_grpc
from batchline.codecs.oip import rest
from batchline.codecs.tensors import ndlist, npz, safetensors
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import object_array
from batchline.core.errors import BatchlineError
from tests.support import wire
from tests.support.wire import SCHEMA, spec

LIMITS = Limits(max_body_bytes=2**20, max_elements=2**25)
ONES = np.ones((2, 3), np.float32)
LARGE = [5000, 5000]
NDLIST = ndlist.encode([("x", ONES)])
ZEROS = bytes(2**25)


def npy(shape, descr="<f4", data=b""):
    header = repr({"descr": descr, "fortran_order": False, "shape": tuple(shape)}).encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(body := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return body.getvalue()


def tensors_file(data=b"", **entries):
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + data


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def v2(shape, datatype="FP32", tail=b"", **fields):
    return json.dumps({"inputs": [spec("x", datatype, shape, **fields)]}).encode() + b"\0" + tail


def sized(size):
    return {"binary_data_size": size}


def grpc(shape, datatype="FP32", raw=(), **fields):
    inputs = [spec("x", datatype, shape, **fields)]
    return SCHEMA.ModelInferRequest(inputs=inputs, raw_input_contents=raw).SerializeToString()


def eas_body(dtype, shape, **values):
    inputs = {"x": eas.SCHEMA.ArrayProto(dtype=dtype, array_shape={"dim": shape}, **values)}
    return eas.SCHEMA.PredictRequest(inputs=inputs).SerializeToString()


def read_v2(body, limits):
    head, _, tail = body.partition(b"\0")
    return rest.read_request(head + tail, len(head), limits)


def read_grpc(body, limits):
    return oip_grpc.UnreadInferRequest(body).read(limits)


def read_gzip(body, limits):
    return compression.decompress(body, "gzip", limits)


def read_deflate(body, limits):
    return compression.decompress(body, "deflate", limits)


BOMB = zipped({"x.npy": npy([2**23], data=ZEROS)})
TRUE_SIZE = struct.pack("<I", len(npy([2**23])) + len(ZEROS))
CASES = [
    (read_gzip, gzip.compress(ZEROS), "larger than 1048576 bytes"),
    (read_deflate, zlib.compress(ZEROS), "larger than 1048576 bytes"),
    (read_gzip, gzip.compress(b"abc")[:-3], "cut short"),
    (read_gzip, b"plain", "not valid gzip"),
    (ndlist.decode, b"\x7f\xff\xff\xff", "2147483647 tensors"),
    (ndlist.decode, NDLIST[:-1], "cut short"),
    (ndlist.decode, NDLIST + b"x", "bytes follow"),
    (ndlist.decode, NDLIST.replace(b"FLOAT32", b"UNKNOWN"), "x: the datatype 'UNKNOWN'"),
    (ndlist.decode, NDLIST.replace(struct.pack(">2q", 2, 3), struct.pack(">2q", *LARGE)), "got 24"),
    (ndlist.decode, NDLIST.replace(struct.pack(">q", 3), struct.pack(">q", -3)), "length -3"),
    (npz.decode_npy, npy(LARGE), "takes 100000000 bytes, got 0"),
    (npz.decode_npy, npy([0, 2**40]), "BATCHLINE_MAX_ELEMENTS"),
    (npz.decode_npy, npy([1], "|O"), "pickle"),
    (npz.decode_npy, npy([1], "<c8"), "c8 is not supported"),
    (npz.decode_npy, npy([1], "<U1", b"\xff" * 4), "not valid Unicode"),
    (npz.decode_npy, npy([1], [("a", "<f4")]), "one plain type"),
    (npz.decode, BOMB, "larger than 1048576 bytes"),
    (npz.decode, BOMB.replace(TRUE_SIZE, struct.pack("<I", 200)), "Bad CRC"),
    (npz.decode, zipped({"x.npy": npy([0])}, zipfile.ZIP_BZIP2), "stored or deflated"),
    (npz.decode, zipped({"notes.txt": "hello"}), "notes.txt: not an npy array"),
    (safetensors.decode, b"\xff" * 8 + b"{}", "not safetensors"),
    (safetensors.decode, tensors_file(x=entry(LARGE, 0, 10**8)), "pass the end"),
    (safetensors.decode, tensors_file(b"1234", x=entry(LARGE, 0, 4)), "got 4"),
    (safetensors.decode, tensors_file(b"1234", x=entry([], 0, 4), y=entry([], 0, 4)), "overlap"),
    (safetensors.decode, tensors_file(b"1", x=entry([], 0, 1, "F8_E4M3")), "not supported"),
    (read_v2, v2(LARGE, parameters=sized(10**8)), "0 bytes are left"),
    (read_v2, v2(LARGE, data=[1]), "takes 25000000 values, got 1"),
    (read_v2, v2(LARGE, "BYTES", data=[]), "25000000 strings"),
    (read_v2, v2([2**32, 2**32], data=[]), "BATCHLINE_MAX_ELEMENTS"),
    (read_v2, v2([-1], data=[1]), "length -1"),
    (read_v2, v2([1] * 33, data=[1]), "33 axes"),
    (read_v2, v2([1], "FLOAT", data=[1]), "unknown datatype 'FLOAT'"),
    (read_v2, v2([1]), "neither data nor"),
    (read_v2, v2([1], tail=b"1234", data=[1], parameters=sized(4)), "both data and"),
    (read_v2, v2([1], tail=b"12345", parameters=sized(4)), "1 bytes follow"),
    (read_v2, v2([1], "BYTES", b"\xff\xff\xff\x7fa", parameters=sized(5)), "exactly 1 BYTES"),
    (read_v2, v2([1], "BOOL", b"\x02", parameters=sized(1)), "0 or 1"),
    (read_v2, v2([2, 3], data=[[1, 2], [3, 4], [5, 6]]), r"nested as \[3, 2\]"),
    (read_v2, v2([3], data=[[1], [2, 3]]), "different lengths"),
    (read_v2, v2([2], "UINT8", data=[255, 256]), "256 is outside the range of UINT8"),
    (read_v2, v2([1], "BYTES", data=["?"], parameters={"content_type": "base64"}), "base64"),
    (read_v2, v2([1], parameters={"shared_memory_region": "r"}), "shared memory"),
    (read_v2, v2([1], data="@").replace(b'"@"', b"[" * 10_000 + b"]" * 10_000), "nested"),
    (read_grpc, grpc(LARGE, raw=[b"1234"]), "got 4"),
    (read_grpc, grpc(LARGE), "values in fp32_contents, got 0"),
    (read_grpc, grpc([1], raw=[b"1234", b""]), "each of 1 inputs, got 2"),
    (read_grpc, grpc([1], raw=[b"1234"], contents={"fp32_contents": [1]}), "has contents"),
    (read_grpc, grpc([1], "INT8", contents={"int_contents": [128]}), "range of INT8"),
    (read_grpc, grpc([1], "FP16", contents={"fp32_contents": [1]}), "use raw_input_contents"),
    (read_grpc, wire.v2_grpc({"x": ONES}).SerializeToString()[:-1], "cut short"),
    (eas.read_request, b"\x12\x00" * 400_000, "40000 fields"),
    (eas.read_request, b"", "no inputs"),
    (eas.read_request, eas_body(1, LARGE), "takes 25000000 values"),
    (eas.read_request, eas_body(4, [], int_val=[256]), "range of UINT8"),
    (eas.read_request, eas_body(19, [], float_val=[1e9]), "range of FP16"),
    (eas.read_request, eas_body(21, []), "numbered 21"),
]


@pytest.mark.parametrize(("read", "body", "message"), CASES, ids=[case[2] for case in CASES])
def test_refused_with_its_cause_and_without_allocating(read, body, message):
    tracemalloc.start()
    try:
        with pytest.raises(BatchlineError, match=message) as refusal:
            read(body, LIMITS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusal.value.code in ("bad_request", "invalid_input", "too_large")
    assert peak < 3 * LIMITS.max_body_bytes


def test_text_that_a_format_would_change_is_not_written():
    with pytest.raises(BatchlineError, match="y: NDList cannot carry a string of more"):
        ndlist.encode([("y", object_array(["é" * 40_000], []))])
    with pytest.raises(BatchlineError, match="y: npz cannot carry text that ends in NUL"):
        npz.encode([("y", object_array(["a\0"], []))])


def test_words_inside_strings_are_not_taken_for_numbers():
    body = wire.v2_json({"x": np.array([np.nan]), "s": object_array(['"NaN\\', "Infinity"], [2])})
    assert read_v2(body, LIMITS).tensors["s"].tolist() == ['"NaN\\', "Infinity"]


@pytest.mark.parametrize(
    ("header", "coding"),
    [
        ("gzip, deflate, br", "gzip"),
        ("gzip;q=0.5, Deflate", "deflate"),
        ("gzip;q=0", None),
        ("identity, gzip;q=0.9", None),
        ("br, *", None),
    ],
)
def test_accept_encoding(header, coding):
    assert compression.choose_coding(header) == coding
