"""Limits the size of a model's batches for a while after it has run out of memory."""

import math
import time
from collections.abc import Sequence

from batchline.core.data.items import Block

# Memory that another model held may have been freed since.
REMEMBER_SECONDS = 600


class BatchCapacity:
    """The largest batch that a model may be given, as learned from running out of memory.

    It counts elements rather than items, so that long items do not shrink batches of short ones.
    """

    def __init__(self) -> None:
        self._elements = 0
        self._until = 0.0

    def fits(self, batch: Sequence[Block]) -> bool:
        if self._until and time.monotonic() > self._until:
            self._until = 0.0
        return not self._until or elements(batch) <= self._elements

    def limit(self, most: int) -> None:
        """Limit batches to `most` elements for a while. A lower limit that still holds is kept."""
        self._elements = min(most, self._elements) if self._until else most
        self._until = time.monotonic() + REMEMBER_SECONDS


def elements(batch: Sequence[Block]) -> int:
    """Return the number of elements in a batch's inputs, once they are padded."""
    largest = max(sum(math.prod(a.shape[1:]) for a in block.tensors.values()) for block in batch)
    return largest * sum(map(len, batch))
