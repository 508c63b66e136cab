"""Reads and writes the native API's binary form: its JSON, followed by raw tensors.

A body has four parts: a head with two lengths, the JSON document, a JSON index of the tensors, and
the tensors' bytes.
"""

import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from batchline.codecs import strict_json
from batchline.codecs.tensors import elements
from batchline.codecs.tensors.budget import SizeBudget
from batchline.core.data.items import Block
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import cast, datatype_of
from batchline.core.errors import BadRequest, TooLarge

MEDIA_TYPE = "application/vnd.batchline.binary"
MAX_INDEX_BYTES = 2**23
# As the name of an input, it stands for the one that the version requires.
UNNAMED = ""

# The digit is the format's version. Then come the lengths of the JSON and of the index.
_MAGIC = b"BLB1"
_HEAD = struct.Struct("<4sII")

# How a request's items are to be found. With the last two, the JSON has one item that holds all.
Layout = Literal["items", "by_rank", "table"]


class _TensorHeader(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    name: str
    datatype: str
    shape: tuple[int, ...]
    size: int


class _BlockHeader(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    indexes: list[int]
    tensors: list[_TensorHeader]


class Heading(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """Describes the columns of a request in the layout `table`."""

    # All their names in the table's order, which is lost where only some are in a block.
    order: tuple[str, ...] = ()
    # Those that fill the one vector input, in the model's order.
    columns: tuple[str, ...] = ()


class _BodyIndex(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    blocks: list[_BlockHeader]
    layout: Layout = "items"
    table: Heading | None = None


_INDEX = msgspec.json.Decoder(_BodyIndex)


class BinaryMessage(NamedTuple):
    """A request or a reply in binary form: its JSON document, and its blocks of tensors."""

    document: bytes
    blocks: Sequence[Block]
    layout: Layout = "items"
    table: Heading | None = None


def encode(message: BinaryMessage) -> bytes:
    listed, data = [], []
    for block in message.blocks:
        tensors = []
        for name, array in block.tensors.items():
            data.append(elements.to_bytes(array))
            tensors.append(_TensorHeader(name, datatype_of(array), array.shape, len(data[-1])))
        listed.append(_BlockHeader(block.indexes, tensors))
    index = msgspec.json.encode(_BodyIndex(listed, message.layout, message.table))
    head = _HEAD.pack(_MAGIC, len(message.document), len(index))
    return b"".join([head, message.document, index, *data])


def decode(body: bytes | bytearray, limits: Limits | None) -> BinaryMessage:
    """Split a body into its document and its tensors, which are views of `body`.

    Pass `limits` for a request, whose text then stays bytes, and None for a reply.
    """
    if len(body) < _HEAD.size or not body.startswith(_MAGIC):
        raise BadRequest(f"a body of {MEDIA_TYPE} begins with {_MAGIC.decode()} and two lengths")
    _, document_size, index_size = _HEAD.unpack_from(body)
    if limits and index_size > MAX_INDEX_BYTES:
        raise TooLarge(f"the index of tensors is longer than {MAX_INDEX_BYTES} bytes")
    view = memoryview(body)[_HEAD.size :]
    end = document_size + index_size
    index = strict_json.decode(view[document_size:end], _INDEX)
    budget = SizeBudget(limits, 0) if limits else None
    blocks = []
    for listed in index.blocks:
        tensors = {}
        for tensor in listed.tensors:
            name, datatype, shape = tensor.name, tensor.datatype, tensor.shape
            if budget:
                budget.claim(name, datatype, shape)
            if name in tensors or shape[:1] != (len(listed.indexes),) or tensor.size < 0:
                raise BadRequest("expected it once, with a row for each of `indexes`", name[:256])
            start, end = end, end + tensor.size
            array = elements.from_bytes(view[start:end], name, datatype, shape)
            tensors[name] = cast(array, datatype) if datatype == "STRING" and not limits else array
        blocks.append(Block(listed.indexes, tensors))
    if end != len(view):
        raise BadRequest(f"the lengths add up to {_HEAD.size + end} bytes, not {len(body)}")
    return BinaryMessage(bytes(view[:document_size]), blocks, index.layout, index.table)
