"""Reads and writes safetensors. It reads in place, where the library would copy every tensor."""

import msgspec

from batchline.codecs.tensors.budget import MAX_TENSORS, SizeBudget
from batchline.codecs.tensors.elements import TensorList, cannot_carry, from_bytes
from batchline.codecs.tensors.npz import unname, with_names
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import TEXTS, datatype_of
from batchline.core.errors import BadRequest, TooLarge

CANNOT_CARRY = TEXTS

_MAX_HEADER_BYTES = 400 * MAX_TENSORS
_WIRE_NAMES = {
    **{f"INT{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "BF16": "BF16",
    "BOOL": "BOOL",
}
_DATATYPES = {wire: name for name, wire in _WIRE_NAMES.items()}


class _TensorInfo(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def is_safetensors(body: bytes) -> bool:
    return body[4:9] == b"\0\0\0\0{"


def decode(body: bytes, limits: Limits) -> TensorList:
    """Return the tensors in the order of their data. Those named `arr_N` count as unnamed."""
    size = int.from_bytes(body[:8], "little")
    if 8 + size > len(body):
        raise BadRequest(f"not safetensors: a header of {size} bytes in a body of {len(body)}")
    if size > _MAX_HEADER_BYTES:
        raise TooLarge(f"the safetensors header is larger than {_MAX_HEADER_BYTES} bytes")
    try:
        header = msgspec.json.decode(body[8 : 8 + size], type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        budget = SizeBudget(limits, len(header))
        entries = {name: msgspec.json.decode(raw, type=_TensorInfo) for name, raw in header.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequest(f"the safetensors header is not valid: {str(error)[:200]}") from None
    data = memoryview(body)[8 + size :]
    tensors = []
    position = 0
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        start, end = entry.data_offsets
        if not position == start <= end <= len(data):
            raise BadRequest("data_offsets leave a gap, overlap or pass the end", name[:256])
        if entry.dtype not in _DATATYPES:
            raise BadRequest(f"the dtype {entry.dtype[:40]!r} is not supported", name[:256])
        datatype = _DATATYPES[entry.dtype]
        budget.claim(name, datatype, entry.shape)
        tensors.append((name, from_bytes(data[start:end], name, datatype, entry.shape)))
        position = end
    if position != len(data):
        raise BadRequest("bytes follow the last tensor of the safetensors data")
    return unname(tensors)


def encode(tensors: TensorList) -> bytes:
    """Encode the tensors, with keys in their order and the widest data first, for alignment."""
    named = with_names(tensors)
    entries = {}
    parts = []
    position = 0
    for name, array in sorted(named, key=lambda pair: -pair[1].itemsize):
        datatype = datatype_of(array)
        if datatype in CANNOT_CARRY:
            raise cannot_carry("safetensors", name, datatype)
        offsets = position, position + array.nbytes
        entries[name] = _TensorInfo(_WIRE_NAMES[datatype], array.shape, offsets)
        parts.append(array.tobytes())
        position += array.nbytes
    header = msgspec.json.encode({name: entries[name] for name, _ in named})
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, *parts])
