"""Reads a request in the binary form, and checks its items against a signature."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from batchline.codecs.native import json_body
from batchline.codecs.native.binary_form import UNNAMED, Heading, Layout, decode
from batchline.codecs.native.whole_inputs import bind_whole, inputs_of_table
from batchline.codecs.tensors import json_sizes, json_tensors
from batchline.codecs.tensors.json_items import main_input
from batchline.core.data.checks import check_columns, check_rows
from batchline.core.data.columns import check_width
from batchline.core.data.items import Block, Items
from batchline.core.data.limits import Limits
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Misfit, Tensors
from batchline.core.errors import BadRequest, InvalidInput
from batchline.core.versions import Version

T = TypeVar("T")


@dataclass
class BinaryRequest:
    """A binary request that has been read, but not yet checked against a signature."""

    document: json_body.NativeRequest
    blocks: Sequence[Block]
    layout: Layout
    table: Heading | None

    def check(self, version: Version, limits: Limits) -> tuple[Items, list[str]]:
        """Check the items against the version's signature, and return them and their ids."""
        # A table's column without a name is an index, as `to_csv` writes it.
        named = self if self.layout == "table" else self._named(version.signature)
        items = named._check(version, limits)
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
