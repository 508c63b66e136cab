"""Reads and writes the native API's binary form: its JSON, followed by raw tensors.

A body has four parts: a head with two lengths, the JSON document, a JSON index of the tensors, and
the tensors' bytes.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from batchline.codecs.native import json_body
from batchline.codecs.native.whole_inputs import bind_whole, inputs_of_table
from batchline.codecs.tensors import elements, json_sizes, json_tensors
from batchline.codecs.tensors.budget import SizeBudget
from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.checks import check_columns, check_rows
from batchline.core.data.columns import check_width
from batchline.core.data.items import Block, Items
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Misfit, Tensors, cast, datatype_of
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.versions import Version

T = TypeVar("T")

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
    index = json_tensors.decode(view[document_size:end], _INDEX)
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


@dataclass
class BinaryRequest:
    """A binary request that has been read, but not yet checked against a signature."""

    document: json_body.NativeRequest
    blocks: Sequence[Block]
    layout: Layout
    table: Heading | None

    def check(self, version: Version, limits: Limits) -> tuple[Items, list[str]]:
        """Check the items against the version's signature, and return them and their ids."""
        items = self._named(version.signature)._check(version, limits)
        limits.check_elements(sum(a.size for b in items.blocks for a in b.tensors.values()))
        given = self.layout == "items"
        return items, self.document.ids if given else [str(at) for at in range(items.count)]

    def _named(self, signature: Signature) -> "BinaryRequest":
        items = self.document.items
        in_json = any(UNNAMED in i.inputs for i in items if isinstance(i, json_body.NativeItem))
        if not in_json and not any(UNNAMED in block.tensors for block in self.blocks):
            return self
        spec = main_input(signature)
        if spec is None:
            names = ", ".join(known.name for known in signature.inputs[:20])
            raise BadRequest(
                f"a value needs the name of an input, since there are several: {names}"
            )

        def rename(values: dict[str, T]) -> dict[str, T]:
            return {name or spec.name: value for name, value in values.items()}

        items = [
            replace(item, inputs=rename(item.inputs))
            if isinstance(item, json_body.NativeItem)
            else item
            for item in items
        ]
        blocks = [Block(block.indexes, rename(block.tensors)) for block in self.blocks]
        return BinaryRequest(replace(self.document, items=items), blocks, self.layout, self.table)

    def _check(self, version: Version, limits: Limits) -> Items:
        signature, document = version.signature, self.document
        if self.layout == "items" and not self.blocks:
            return document.check(signature, limits)
        if self.layout == "items" and self._is_one_block():
            columns = _one_unknown(signature, self.blocks[0].tensors)
            return check_columns(signature, columns, len(document.ids), document.parameters)
        rows, parameters = document.read_rows(signature, limits)
        for block in self.blocks:
            if self.layout == "items":
                block = Block(block.indexes, _one_unknown(signature, block.tensors))
            for position, index in enumerate(block.indexes):
                if isinstance(row := rows[index], dict):
                    row.update(block.row(position))
        if self.layout == "items" or isinstance(whole := rows[0], InvalidInput):
            return check_rows(signature, rows, parameters)
        if self.layout == "by_rank":
            return bind_whole(version, whole, False, parameters[0], limits)
        heading = self.table or Heading()
        cells = self._cells(whole, heading.order, limits)
        inputs = inputs_of_table(signature, cells, heading.columns)
        return bind_whole(version, inputs, True, parameters[0], limits)

    def _cells(
        self, read: dict[str, object], order: Sequence[str], limits: Limits
    ) -> dict[str, object]:
        """Return a table's columns in order, also those in JSON that have no input's name."""
        check_width(len(read))
        item = self.document.items[0]
        assert isinstance(item, json_body.NativeItem)
        cells = {name: read[name] for name in order if name in read} | read
        counted = json_sizes.Values(limits)
        for name, raw in item.inputs.items():
            try:
                if cells[name] is None:
                    counted.claim(text := bytes(raw))
                    cells[name] = json_tensors.read_values(text, limits)
            except Misfit as error:
                raise BadRequest(str(error), name[:256]) from None
        return cells

    def _is_one_block(self) -> bool:
        items = self.document.items
        return self.blocks[0].indexes == list(range(len(items))) and all(
            isinstance(item, json_body.NativeItem) and not (item.inputs or item.parameters)
            for item in items
        )


def read_request(body: bytes, limits: Limits) -> BinaryRequest:
    """Decode a binary request, and check that its blocks agree with its JSON."""
    message = decode(body, limits)
    document = json_body.read_request(message.document, limits)
    if message.layout != "items" and len(document.ids) > 1:
        raise BadRequest(f"expected one item with the layout {message.layout}", "items")
    free = set(range(len(document.ids)))
    for block in message.blocks:
        if not free.issuperset(block.indexes) or len(set(block.indexes)) != len(block):
            raise BadRequest("expected positions in `items`, each in one block at most", "indexes")
        free.difference_update(block.indexes)
        for index in block.indexes:
            item = document.items[index]
            for name in item.inputs if isinstance(item, json_body.NativeItem) else ():
                if name in block.tensors:
                    raise BadRequest("given both in the JSON and in a block", name[:256])
    return BinaryRequest(document, message.blocks, message.layout, message.table)


def _one_unknown(signature: Signature, tensors: Tensors) -> Tensors:
    """Return only the first tensor with an unknown name, or all of them if there is none.

    One unknown name fails an item, and thousands would be split into rows for nothing.
    """
    unknown = next((name for name in tensors if name not in signature.input_names), None)
    return tensors if unknown is None else {unknown: tensors[unknown]}
