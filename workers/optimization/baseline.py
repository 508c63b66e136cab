"""Records the original's answers to the checked rows, and asks a candidate the same."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from batchline.core.data.batchifiers import split
from batchline.core.data.items import Block, without
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BatchlineError
from workers.execution.instance import Instance
from workers.execution.model_errors import BrokenProcess
from workers.optimization.data import name_rows
from workers.optimization.rows import DATA, CheckedRows, renumbered

# The first items of each source run alone, since a batch of one may take another path.
_LONE_ITEMS = 8
_BATCH_ITEMS = 256
# A source is cut short once the original has spent this long on it, or has given this much.
_MAX_SECONDS = 120
_MAX_OUTPUT_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Answered:
    """One batch, with the original's outputs for each of its items, or None where it failed."""

    rows: CheckedRows
    blocks: list[Block]
    outputs: list[Tensors | None]

    @property
    def numbers(self) -> list[int]:
        return [number for block in self.blocks for number in block.indexes]


class Baseline:
    """The loaded original, and its answers. `start` loads it, and does again after a crash."""

    def __init__(self, start: Callable[[], Instance]) -> None:
        self._start = start
        self.instance = start()
        self.batches: list[Answered] = []
        self.notes: list[str] = []
        # How many items were run, by their source.
        self.counts: dict[str, int] = {}

    def record(self, rows: CheckedRows) -> None:
        """Run the rows, or as many as is practical, and keep the answers."""
        stop_at, size = time.monotonic() + _MAX_SECONDS, 0
        failed: list[int] = []
        count = 0
        for blocks in _batches(rows.blocks, min(4 * self.instance.max_items, _BATCH_ITEMS)):
            try:
                batch = Answered(rows, blocks, answer(self.instance, blocks))
            except BrokenProcess as ended:
                if rows.real:
                    raise BatchlineError(f"the original {ended} on {rows.source}") from None
                self.notes.append(f"The original {ended} on some of {rows.source}.")
                self.instance = self._start()
                break
            self.batches.append(batch)
            count += len(batch.outputs)
            failed += [
                n for n, row in zip(batch.numbers, batch.outputs, strict=True) if row is None
            ]
            size += sum(array.nbytes for row in batch.outputs if row for array in row.values())
            if time.monotonic() > stop_at or size > _MAX_OUTPUT_BYTES:
                break
        self.counts[rows.source] = self.counts.get(rows.source, 0) + count
        if count < len(rows):
            self.notes.append(f"Of {rows.source}, {len(rows) - count:,} items were left unchecked.")
        if failed and rows.source == DATA:
            named = name_rows(dict.fromkeys(failed, ""))
            self.notes.append(f"The original fails on these rows of the data: {named}.")

    def answered(self, real_only: bool) -> Iterator[Block]:
        """Yield the items that the original answers, in the order in which they were recorded."""
        for batch in self.batches:
            if batch.rows.real or not real_only:
                failed = {at for at, row in enumerate(batch.outputs) if row is None}
                yield from without([*renumbered(batch.blocks)], failed)

    def close(self) -> None:
        self.instance.close()


def answer(instance: Instance, blocks: Sequence[Block]) -> list[Tensors | None]:
    """Return each item's outputs, or None if it failed. An error's text may quote the item."""
    rows = instance.run([*renumbered(blocks)]).rows()
    return [row if isinstance(row, dict) else None for row in rows]


def _batches(blocks: Sequence[Block], size: int) -> list[list[Block]]:
    """Split items into batches, in an order of which any start is a fair sample."""
    first = next(split(blocks, _LONE_ITEMS), [])
    lone = {number for block in first for number in block.indexes}
    rest = list(split(without(blocks, lone), size))
    return [*split(first, 1), *(rest[at] for at in np.random.default_rng(0).permutation(len(rest)))]
