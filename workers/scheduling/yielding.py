"""Runs background work in slices, so that a live request waits for one slice at most."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from batchline.store.queue.consumer import ClaimedEntry
from batchline.store.queue.settlements import Work
from workers.scheduling.batch_sizing import QUICK_SECONDS

# A worker that has run a live batch this recently expects another.
LIVE_SECONDS = 2
_SLICES = 4


class Sliced:
    """The background items that are claimed and have not run yet.

    Their entries stay claimed until the last item has run.
    """

    def __init__(self, entries: Sequence[ClaimedEntry]) -> None:
        self.left = deque(work for entry in entries for work in entry.work)

    def take(self, capacity: int) -> list[Work]:
        """Remove and return the next `capacity` items, or all that are left."""
        taken = []
        while self.left and capacity:
            work = self.left.popleft()
            if (size := len(work.block)) > capacity:
                self.left.appendleft(replace(work, block=work.block.slice(capacity, size)))
                work = replace(work, block=work.block.slice(0, capacity))
            taken.append(work)
            capacity -= len(work.block)
        return taken


class Yielding:
    """Decides how much background work may run before the engine looks for live work again."""

    def __init__(self) -> None:
        self._live_at = -math.inf

    def ran_live(self) -> None:
        self._live_at = time.monotonic()

    @property
    def expects_live(self) -> bool:
        return time.monotonic() - self._live_at < LIVE_SECONDS

    def slices(
        self, sliced: Sliced, batch: int, live_waits: Callable[[], bool]
    ) -> Iterator[list[Work]]:
        """Yield the slices of one turn.

        Beside live traffic that is a quarter of a batch. Otherwise it is whole batches, until live
        work arrives.
        """
        if self.expects_live:
            yield sliced.take(max(batch // _SLICES, 1))
            return
        looked_at = time.monotonic()
        while sliced.left:
            if time.monotonic() - looked_at >= QUICK_SECONDS:
                if live_waits():
                    return
                looked_at = time.monotonic()
            yield sliced.take(batch)
