"""`x` to a request and a reply to `y`, for each format that a measured server speaks.

These share no code with batchline's codecs, so that a fault there cannot cancel itself out.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

Array = NDArray[Any]
Message = tuple[dict[str, str], bytes]

JSON = {"Content-Type": "application/json"}
_BYTES = {"Content-Type": "application/octet-stream"}
_BOUNDARY = "a-line-that-no-tensor-holds"


@dataclass(frozen=True)
class Wire:
    """The first axis of every array counts items. `encode` gives headers and a body."""

    encode: Callable[[Array], Message]
    decode: Callable[[bytes], Array]
    binary: bool = False


def _encode_native(x: Array) -> Message:
    return JSON, orjson.dumps({"items": [{"inputs": {"x": item}} for item in x.tolist()]})


def _decode_native(body: bytes) -> Array:
    return np.array([result["outputs"]["y"] for result in json.loads(body)["results"]])


def _tensor(x: Array) -> dict[str, Any]:
    return {"name": "x", "datatype": x.dtype.name.upper().replace("FLOAT", "FP"), "shape": x.shape}


def _encode_v2(x: Array) -> Message:
    return JSON, orjson.dumps({"inputs": [_tensor(x) | {"data": x.ravel().tolist()}]})


def _encode_v2_binary(x: Array) -> Message:
    head = orjson.dumps({"inputs": [_tensor(x) | {"parameters": {"binary_data_size": x.nbytes}}]})
    return _BYTES | {"Inference-Header-Content-Length": str(len(head))}, head + x.tobytes()


def _decode_v2(body: bytes) -> Array:
    [y] = json.loads(body)["outputs"]
    return np.array(y["data"]).reshape(y["shape"])


def _encode_form(x: Array) -> Message:
    head = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="x"; filename="x"\r\n\r\n'
    headers = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
    return headers, head.encode() + x.tobytes() + f"\r\n--{_BOUNDARY}--\r\n".encode()


def _decode_plain(body: bytes) -> Array:
    return np.array(json.loads(body))


NATIVE = Wire(_encode_native, _decode_native)
V2 = Wire(_encode_v2, _decode_v2)
V2_BINARY = Wire(_encode_v2_binary, _decode_v2, binary=True)
# For the peers that leave the format to their user: the least that can be sent.
PLAIN = Wire(lambda x: (JSON, orjson.dumps({"x": x.tolist()})), _decode_plain)
RAW = Wire(lambda x: (_BYTES, x.tobytes()), _decode_plain, binary=True)
FORM = Wire(_encode_form, _decode_plain, binary=True)
