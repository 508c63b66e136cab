"""Defines blocks, the form in which items travel: stacked arrays, with no object for each item."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeAlias

import msgspec
import numpy as np

from batchline.core.data.parameters import Parameters, parameters_key
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import BatchlineError

Row: TypeAlias = Tensors | BatchlineError | None


class Block(msgspec.Struct, gc=False):
    """A group of items that have the same tensor names, shapes and parameters.

    Every tensor has a first axis that counts the items, and `indexes` gives their positions in the
    request. Arrays may be read-only views of a message.
    """

    indexes: list[int]
    tensors: Tensors
    parameters: Parameters = {}

    def __len__(self) -> int:
        return len(self.indexes)

    def slice(self, start: int, stop: int) -> "Block":
        tensors = {name: array[start:stop] for name, array in self.tensors.items()}
        return Block(self.indexes[start:stop], tensors, self.parameters)

    def row(self, position: int) -> Tensors:
        """Return one item's tensors. Scalars stay arrays."""
        return {name: array[position, ...] for name, array in self.tensors.items()}

    def layout(self) -> Hashable:
        """Return a key that is equal for blocks that can be joined."""
        shapes = tuple([(name, array.shape[1:]) for name, array in self.tensors.items()])
        return shapes, parameters_key(self.parameters)


class Items(msgspec.Struct):
    """Holds a request's checked inputs, or its results.

    Each of the `count` items has tensors in a block, or an error, or neither yet.
    """

    count: int
    blocks: list[Block] = []
    errors: dict[int, BatchlineError] = {}

    def rows(self) -> list[Row]:
        """Return each item's tensors or error in order, with None for an item that has neither."""
        rows: list[Row] = [None] * self.count
        for block in self.blocks:
            for position, index in enumerate(block.indexes):
                rows[index] = block.row(position)
        for index, error in self.errors.items():
            rows[index] = error
        return rows

    def first_error(self) -> tuple[int, BatchlineError] | None:
        """Return the index and the error of the first failed item, or None."""
        return min(self.errors.items(), key=lambda pair: pair[0], default=None)


def single(index: int, tensors: Tensors, parameters: Parameters | None = None) -> Block:
    """Return a block that holds one item."""
    columns = {name: array[np.newaxis] for name, array in tensors.items()}
    return Block([index], columns, parameters or {})


def join(blocks: Sequence[Block]) -> Block:
    """Concatenate blocks of the same layout into one."""
    first = blocks[0]
    if len(blocks) == 1:
        return first
    indexes = [index for block in blocks for index in block.indexes]
    tensors = {name: np.concatenate([b.tensors[name] for b in blocks]) for name in first.tensors}
    return Block(indexes, tensors, first.parameters)


def join_alike(blocks: Iterable[Block]) -> list[Block]:
    """Join the blocks that have the same layout, and return the fewest blocks possible."""
    groups: dict[Hashable, list[Block]] = {}
    for block in blocks:
        groups.setdefault(block.layout(), []).append(block)
    return [join(group) for group in groups.values()]


def split_evenly(items: Items, parts: int) -> list[Items]:
    """Split items into runs of equal length, each numbered from 0."""
    rows = items.count // parts
    shares = [Items(rows) for _ in range(parts)]
    for block in items.blocks:
        stop = 0
        for part, run in groupby(block.indexes, lambda index: index // rows):
            own = [index % rows for index in run]
            start, stop = stop, stop + len(own)
            shares[part].blocks.append(
                Block(own, block.slice(start, stop).tensors, block.parameters)
            )
    for index, error in items.errors.items():
        shares[index // rows].errors[index % rows] = error
    return shares


def alike_rows(keys: Sequence[Array]) -> list[Array]:
    """Group the positions at which all of these columns have equal values. Each group is sorted."""
    order = np.lexsort(keys)
    changes = np.any([np.diff(key[order]) for key in keys], axis=0)
    return np.split(order, np.flatnonzero(changes) + 1)


def without(blocks: Sequence[Block], indexes: set[int]) -> list[Block]:
    """Return the blocks without the items that have these indexes."""
    kept = []
    for block in blocks:
        rows = [row for row, index in enumerate(block.indexes) if index not in indexes]
        if len(rows) == len(block):
            kept.append(block)
        elif rows:
            tensors = {name: array[rows] for name, array in block.tensors.items()}
            kept.append(Block([block.indexes[row] for row in rows], tensors, block.parameters))
    return kept
