"""Reads and writes DJL's NDList, in the dialects of its Java and Python libraries.

It reads record versions 1 to 3, and writes version 3.
"""

import re
import struct

from batchline.codecs.tensors.budget import SizeBudget
from batchline.codecs.tensors.elements import TensorList, cannot_carry, from_bytes
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import INTEGER_RANGES, Array, datatype_of, object_array
from batchline.core.data.values import MAX_RANK
from batchline.core.errors import BadRequest

CANNOT_CARRY = frozenset({"BYTES"})

_WIRE_NAMES = {
    **{name: name for name in (*INTEGER_RANGES, "STRING")},
    **{f"FP{bits}": f"FLOAT{bits}" for bits in (16, 32, 64)},
    "BF16": "BFLOAT16",
    "BOOL": "BOOLEAN",
}
_DATATYPES = {wire: name for name, wire in _WIRE_NAMES.items()} | {"BOOL": "BOOL"}
_MAGIC = b"\x00\x04NDAR"
_PYTHON_START = re.compile(rb"....\x00\x04NDAR\x00\x00\x00\x03\x00\x00\x07default", re.DOTALL)
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")


def is_ndlist(body: bytes) -> bool:
    return body.startswith(_MAGIC, 4) or body == bytes(4)


def is_python_dialect(body: bytes) -> bool:
    """Return whether DJL's Python library wrote this, which only its storage string shows."""
    return _PYTHON_START.match(body) is not None


def decode(body: bytes, limits: Limits) -> TensorList:
    reader = _RecordReader(body)
    count = reader.count()
    budget = SizeBudget(limits, count)
    tensors = [_read_record(reader, budget, index) for index in range(count)]
    if reader.position != len(body):
        raise BadRequest(f"bytes follow the last of the NDList's {count} tensors")
    return tensors


def encode(tensors: TensorList, python_dialect: bool = False) -> bytes:
    """Encode an NDList. The dialect matters, as no spelling of a boolean suits both libraries."""
    parts = [struct.pack(">i", len(tensors))]
    for index, (name, array) in enumerate(tensors):
        label = name or f"tensor {index}"
        datatype = datatype_of(array)
        if datatype in CANNOT_CARRY:
            raise cannot_carry("NDList", label, datatype)
        wire_name = "BOOL" if python_dialect and datatype == "BOOL" else _WIRE_NAMES[datatype]
        parts += [
            _MAGIC + struct.pack(">i?", 3, name is not None),
            b"" if name is None else _utf(name, label),
            _utf("default" if python_dialect else "DENSE", label) + _utf(wire_name, label),
            struct.pack(f">i{array.ndim}qi", array.ndim, *array.shape, array.ndim),
            b"\x00?" * array.ndim,
        ]
        if datatype == "STRING":
            parts += [struct.pack(">i", array.size), *(_utf(text, label) for text in array.flat)]
        else:
            parts += [struct.pack(">ci", b"<", array.nbytes), array.tobytes()]
    return b"".join(parts)


class _RecordReader:
    def __init__(self, body: bytes) -> None:
        self._body = memoryview(body)
        self.position = 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._body):
            raise BadRequest(f"the NDList is cut short: {size} bytes are due at offset {start}")
        return self._body[start : self.position]

    def count(self) -> int:
        count = int.from_bytes(self.take(4), "big", signed=True)
        if count < 0:
            raise BadRequest(f"not an NDList: a negative count at offset {self.position - 4}")
        return count

    def utf(self) -> str:
        """Read Java's modified UTF-8, in which NUL takes two bytes and each surrogate three."""
        data = bytes(self.take(int.from_bytes(self.take(2), "big")))
        if data.isascii():
            return data.decode()
        try:
            halves = data.replace(b"\xc0\x80", b"\x00").decode(errors="surrogatepass")
            return halves.encode("utf-16-be", "surrogatepass").decode("utf-16-be")
        except UnicodeError:
            offset = self.position - len(data)
            raise BadRequest(f"the NDList has invalid text at offset {offset}") from None


def _read_record(reader: _RecordReader, budget: SizeBudget, index: int) -> tuple[str | None, Array]:
    if reader.take(len(_MAGIC)) != _MAGIC:
        raise BadRequest(f"not an NDList: tensor {index} does not start with NDAR")
    version = reader.count()
    if version not in (1, 2, 3):
        raise BadRequest(f"expected record version 1, 2 or 3, got {version}", f"tensor {index}")
    name = reader.utf() if version > 1 and reader.take(1)[0] else None
    label = (name or f"tensor {index}")[:256]
    reader.utf()  # The storage: every writer sends dense data, whatever it says here.
    wire_name = reader.utf()
    if wire_name not in _DATATYPES:
        raise BadRequest(f"the datatype {wire_name[:40]!r} is not supported", label)
    datatype = _DATATYPES[wire_name]
    rank = reader.count()
    if rank > MAX_RANK:
        raise BadRequest(f"has {rank} axes; the limit is {MAX_RANK}", label)
    shape = struct.unpack(f">{rank}q", reader.take(8 * rank))
    size = budget.claim(label, datatype, shape)
    reader.take(2 * reader.count())  # The layout names the axes and changes no data.
    if datatype != "STRING":
        big_endian = version == 3 and reader.take(1)[0] == ord(">")
        array = from_bytes(reader.take(reader.count()), label, datatype, shape, big_endian)
    elif (count := reader.count()) == size:
        array = object_array([reader.utf() for _ in range(size)], shape)
    else:
        raise BadRequest(f"shape {list(shape)} takes {size} strings, got {count}", label)
    return name or None, array


def _utf(text: str, label: str) -> bytes:
    halves = _ASTRAL.sub(_surrogates, text)
    data = halves.encode(errors="surrogatepass").replace(b"\x00", b"\xc0\x80")
    if len(data) > 0xFFFF:
        raise cannot_carry("NDList", label, "a string of more than 65,535 bytes")
    return struct.pack(">H", len(data)) + data


def _surrogates(character: re.Match[str]) -> str:
    return "".join(map(chr, struct.unpack(">2H", character[0].encode("utf-16-be"))))
