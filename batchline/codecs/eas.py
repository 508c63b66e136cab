"""Reads and writes Alibaba EAS's protobuf messages, and computes its request signatures."""

import base64
import hashlib
import hmac
from typing import Any

import msgspec
import numpy as np

from batchline.codecs import protobuf
from batchline.codecs.tensors.budget import SizeBudget
from batchline.codecs.tensors.elements import as_bytes, cannot_carry, from_flat
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import Array, Tensors, datatype_of
from batchline.core.errors import BadRequest

FORMAT = "EAS protobuf"
CANNOT_CARRY = frozenset({"UINT32", "UINT64"})

SCHEMA = protobuf.Schema("eas")

# For each datatype: its number, the field that holds its values, and that field's type.
_TYPES: dict[str, tuple[int, str, Any]] = {
    "FP32": (1, "float_val", np.float32),
    "FP64": (2, "double_val", np.float64),
    "INT32": (3, "int_val", np.int32),
    "UINT8": (4, "int_val", np.int32),
    "INT16": (5, "int_val", np.int32),
    "INT8": (6, "int_val", np.int32),
    "STRING": (7, "string_val", object),
    "BYTES": (7, "string_val", object),
    "INT64": (9, "int64_val", np.int64),
    "BOOL": (10, "bool_val", np.bool_),
    "BF16": (14, "float_val", np.float32),
    "UINT16": (17, "int_val", np.int32),
    "FP16": (19, "float_val", np.float32),
}
_DATATYPES = {number: datatype for datatype, (number, _, _) in _TYPES.items()}


class PredictRequest(msgspec.Struct, gc=False):
    """An EAS request whose tensors have been decoded."""

    signature_name: str
    tensors: Tensors
    output_filter: list[str]


def read_request(body: bytes, limits: Limits) -> PredictRequest:
    """Decode a PredictRequest. Its fields are counted first, so that parsing it is bounded."""
    for _ in protobuf.outer_fields(body):
        pass
    try:
        message = protobuf.parse(SCHEMA.PredictRequest, body)
        if not message.inputs:
            raise BadRequest("the PredictRequest has no inputs")
    except BadRequest as error:
        raise BadRequest(f"{error}; send a TFRequest, not a TorchRequest or a string") from None
    tensors = read_tensors(message.inputs, limits)
    return PredictRequest(message.signature_name, tensors, message.output_filter[:])


def read_tensors(entries: Any, limits: Limits) -> Tensors:
    budget = SizeBudget(limits, len(entries))
    return {name: _read_tensor(name, entries[name], budget) for name in sorted(entries)}


def write_response(tensors: Tensors) -> bytes:
    message = SCHEMA.PredictResponse()
    write_tensors(message.outputs, tensors)
    return bytes(message.SerializeToString())


def write_tensors(entries: Any, tensors: Tensors) -> None:
    for name, array in tensors.items():
        datatype = datatype_of(array)
        if datatype in CANNOT_CARRY:
            raise cannot_carry(FORMAT, name, datatype)
        entry = entries[name]
        entry.dtype, field, dtype = _TYPES[datatype]
        entry.array_shape.dim.extend(array.shape)
        values = as_bytes(array) if dtype is object else array.astype(dtype).ravel().tolist()
        getattr(entry, field).extend(values)


def body_digest(body: bytes) -> str:
    """Return the value of Content-MD5, which EAS writes in hex."""
    return hashlib.md5(body, usedforsecurity=False).hexdigest()


def authorization(token: str, digest: str, content_type: str, date: str, path: str) -> str:
    """Return the Authorization header of a request that `token` signed."""
    signed = "\n".join(["POST", digest, content_type or "application/octet-stream", date, path])
    mac = hmac.digest(token.encode(), signed.encode(), "sha1")
    return f"EAS {base64.b64encode(mac).decode()}"


def _read_tensor(name: str, entry: Any, budget: SizeBudget) -> Array:
    if entry.dtype not in _DATATYPES:
        raise BadRequest(f"the dtype numbered {entry.dtype} is not supported", name[:256])
    datatype = _DATATYPES[entry.dtype]
    _, field, dtype = _TYPES[datatype]
    count = budget.claim(name, datatype, entry.array_shape.dim)
    shape = entry.array_shape.dim[:]
    values = getattr(entry, field)
    if len(values) != count:
        dropped = datatype in ("FP16", "BF16") and not values
        raise BadRequest(
            f"shape {shape} takes {count} values in {field}, got {len(values)}"
            + "; add_feed drops the values of this dtype, so send DT_FLOAT" * dropped,
            name[:256],
        )
    return from_flat(np.fromiter(values, dtype, count), name, datatype, shape)
