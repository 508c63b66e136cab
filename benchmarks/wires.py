"""Arrays to a request and a reply to arrays, for each format that a measured server speaks.

These share no code with batchline's codecs, so that a fault there cannot cancel itself out.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Message = tuple[dict[str, str], bytes]

_JSON = {"Content-Type": "application/json"}


@dataclass(frozen=True)
class Wire:
    """The first axis of every array counts items. `encode` gives headers and a body."""

    encode: Callable[[Arrays], Message]
    decode: Callable[[bytes], Arrays]
    binary: bool = False


def _dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _encode_native(inputs: Arrays) -> Message:
    rows = zip(*(array.tolist() for array in inputs.values()), strict=True)
    return _JSON, _dump({"items": [{"inputs": dict(zip(inputs, r, strict=True))} for r in rows]})


def _decode_native(body: bytes) -> Arrays:
    outputs = [result["outputs"] for result in json.loads(body)["results"]]
    return {name: np.array([each[name] for each in outputs]) for name in outputs[0]}


def _tensor(name: str, array: NDArray[Any]) -> dict[str, Any]:
    datatype = array.dtype.name.upper().replace("FLOAT", "FP")
    return {"name": name, "datatype": datatype, "shape": array.shape}


def _encode_v2(inputs: Arrays) -> Message:
    tensors = [_tensor(name, x) | {"data": x.ravel().tolist()} for name, x in inputs.items()]
    return _JSON, _dump({"inputs": tensors})


def _encode_v2_binary(inputs: Arrays) -> Message:
    tensors = [
        _tensor(name, array) | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in inputs.items()
    ]
    head = _dump({"inputs": tensors})
    headers = {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": str(len(head)),
    }
    return headers, b"".join([head, *(array.tobytes() for array in inputs.values())])


def _decode_v2(body: bytes) -> Arrays:
    return {y["name"]: np.reshape(y["data"], y["shape"]) for y in json.loads(body)["outputs"]}


NATIVE = Wire(_encode_native, _decode_native)
V2 = Wire(_encode_v2, _decode_v2)
V2_BINARY = Wire(_encode_v2_binary, _decode_v2, binary=True)
