"""Each hand-written parser as a function of bytes, with valid inputs to start from.

A target may raise a BatchlineError that blames the caller, and nothing else. What it accepts is
written out again, as a model that echoes its inputs would have it.
"""

import io
import json
import zipfile

import numpy as np

from batchline.client.inputs import write_request
from batchline.codecs import eas, kserve_v1
from batchline.codecs.djl import tensor_json
from batchline.codecs.native import binary_body, binary_form, json_body
from batchline.codecs.oip import common, grpc
from batchline.codecs.oip import rest as oip_rest
from batchline.codecs.tensors import binding, json_tensors, ndlist, npz, safetensors
from batchline.core.data.items import single
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import DTYPES, TEXTS, object_array
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from tests.support import wire
from tests.support.wire import spec

LIMITS = Limits(max_body_bytes=2**20, max_items=100, max_elements=2**14)
_SEVERAL = [
    spec("x", "FP32", [-1]),
    spec("n", "UINT8", [], default=1),
    spec("s", "STRING", [], optional=True),
    spec("b", "BYTES", [-1], optional=True),
]
VERSIONS = [
    wire.version_of(_SEVERAL),
    wire.version_of(_SEVERAL, batchifier="none"),
    wire.version_of([spec("x", "INT64", [2, -1])]),
    wire.version_of([spec("image", "BYTES")], translator="image"),
]


def run(name, data):
    """True if the parser accepted `data`."""
    try:
        TARGETS[name][0](data)
    except (BadRequest, InvalidInput, TooLarge) as error:
        str(error).encode()
        return False
    return True


def _tensor_list(decode, encode):
    def target(data):
        tensors = decode(data, LIMITS)
        encode(tensors)
        binding.bind_by_rank(VERSIONS[len(data) % len(VERSIONS)], tensors, LIMITS)

    return target


def _echo(request, data):
    version = VERSIONS[len(data) % len(VERSIONS)]
    request.timeout_ms()
    request.check_outputs(version.signature)
    parameters = common.declared_parameters(version.signature, request.parameters)
    items = binding.bind_by_first_axis(version, request.tensors, LIMITS, parameters)
    stacked = not version.whole_tensors
    tensors = request.tensors if items.errors else binding.gather(items, stacked)
    known = {name: tensors[name] for name in tensors if not items.errors or not request.outputs}
    return common.present(request, known, stacked)


def _oip_rest(data):
    # A NUL stands for the length header, so that mutations need not keep the two in step.
    head, binary, rest = data.partition(b"\0")
    request = oip_rest.read_request(head + rest, len(head) if binary else None, LIMITS)
    oip_rest.write_responses(request, [request.id], "m", 1, _echo(request, data))


def _oip_grpc(data):
    call = grpc.UnreadInferRequest(data)
    request = call.read(LIMITS)
    call.response(request, "m", 1, _echo(request, data)).SerializeToString()


def _eas(data):
    eas.write_response(eas.read_request(data, LIMITS).tensors)


def _kserve_v1(data):
    version = VERSIONS[sum(data[:1]) % len(VERSIONS)]
    items, rows = kserve_v1.read_request(data[1:], version, LIMITS)
    kserve_v1.write_response(items, version, rows)


def _djl_json(data):
    version = VERSIONS[sum(data[:1]) % len(VERSIONS)]
    items, stacked = tensor_json.read_request(data[1:], version, LIMITS)
    tensor_json.write_response(binding.gather(items, stacked), version)


def _native_binary(data):
    version = VERSIONS[sum(data[:1]) % len(VERSIONS)]
    items, ids = binary_body.read_request(data[1:], LIMITS).check(version, LIMITS)
    document = json_tensors.encode(json_body.item_results_of(ids, items, with_outputs=False))
    binary_form.encode(binary_form.BinaryMessage(document, items.blocks))


def _examples(without=()):
    numbers = [
        {"x": np.arange(4).reshape(2, 2).astype(DTYPES[d])} for d in DTYPES if d not in TEXTS
    ]
    mixed = {"x": np.array([[np.nan], [1.5]], np.float32), "n": np.array([1, 2], np.uint8)}
    text = {"x": np.zeros((2, 0), np.float32), "s": object_array(["a\0b", "é😀"], [2])}
    blob = {"x": object_array([b"\xff", b""], [2])}
    return [
        tensors
        for tensors in [*numbers, mixed, text, blob]
        if not any(wire.datatype_of(array) in without for array in tensors.values())
    ]


def _list_seeds(codec):
    return [codec.encode(list(tensors.items())) for tensors in _examples(codec.CANNOT_CARRY)]


def _npy_seeds():
    archives = [zipfile.ZipFile(io.BytesIO(body)) for body in _list_seeds(npz)]
    return [archive.read(name) for archive in archives for name in archive.namelist()]


def _npz_seeds():
    body = io.BytesIO()
    np.savez_compressed(body, np.asfortranarray(np.ones((2, 3), ">f4")))
    return [body.getvalue(), *_list_seeds(npz)]


def _oip_rest_seeds():
    options = {"classification": 2, "binary_data": True, "content_type": "base64"}
    more = {"outputs": [{"name": "x", "parameters": options}], "parameters": {"timeout": 5}}
    binary = [wire.v2_binary(tensors) for tensors in _examples()]
    plain = [wire.v2_json(t, **f) for t in _examples(["BYTES"]) for f in ({}, more)]
    nested = b'{"inputs":[{"name":"x","datatype":"BYTES","shape":[1,1],"data":[[{"b64":"/w=="}]]}]}'
    return [*plain, nested, *(body[:size] + b"\0" + body[size:] for body, size in binary)]


def _oip_grpc_seeds():
    typed = wire.SCHEMA.ModelInferRequest(
        inputs=[spec("x", "INT8", [1, 2], contents={"int_contents": [1, -1]})],
        outputs=[{"name": "x", "parameters": {"classification": {"int64_param": 1}}}],
        parameters={"timeout": {"int64_param": 5}},
    )
    return [m.SerializeToString() for m in [typed, *map(wire.v2_grpc, _examples())]]


def _json_seeds(*keys):
    row = {"x": [1.5, np.inf], "n": 2, "s": "é", "b": [{"b64": "/w=="}, "a"]}
    columns = {name: [value] for name, value in row.items()}
    values = [[row, row], row, columns, [[1, 2], [3]], [[[1], [2]]], ["/w==", {"b64": ""}]]
    return [
        bytes([choice]) + json.dumps({key: value} if key else value).encode()
        for choice in range(len(VERSIONS))
        for key in keys
        for value in values
    ]


def _native_binary_seeds():
    row = {"x": np.float32([1.5, np.inf]), "n": 2, "s": "é", "b": [b"\xff", b""]}
    item = {"id": "a", "inputs": {"x": np.ones((2, 1), np.int64)}, "parameters": {}}
    given = [*_examples(), row, [row, row], [item, row], np.ones((2, 3)), [b"\xff", b""]]
    bodies = [write_request(inputs, {}, True, {})["content"] for inputs in given]
    for tensors in (_examples()[-3], {"a": np.ones(2), "c": np.arange(2)}):
        table = binary_form.BinaryMessage(
            b'{"items":[{"inputs":{}}]}', [single(0, tensors)], "table"
        )
        bodies.append(binary_form.encode(table))
    return [bytes([choice]) + body for choice in range(len(VERSIONS)) for body in bodies]


TARGETS = {
    "ndlist": (_tensor_list(ndlist.decode, ndlist.encode), lambda: _list_seeds(ndlist)),
    "npy": (_tensor_list(npz.decode_npy, npz.encode), _npy_seeds),
    "npz": (_tensor_list(npz.decode, npz.encode), _npz_seeds),
    "safetensors": (
        _tensor_list(safetensors.decode, safetensors.encode),
        lambda: _list_seeds(safetensors),
    ),
    "oip_rest": (_oip_rest, _oip_rest_seeds),
    "oip_grpc": (_oip_grpc, _oip_grpc_seeds),
    "eas": (_eas, lambda: [wire.eas_request(t) for t in _examples(["UINT32", "UINT64"])]),
    "kserve_v1": (_kserve_v1, lambda: _json_seeds("instances", "inputs")),
    "djl_json": (_djl_json, lambda: _json_seeds("", "inputs")),
    "native_binary": (_native_binary, _native_binary_seeds),
}
