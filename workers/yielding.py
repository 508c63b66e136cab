"""A background batch that runs in slices, so that a live request waits for one slice at most."""

from collections import deque
from collections.abc import Sequence

from msgspec.structs import replace

from batchline.store.claims import ClaimedEntry, Work

# A worker that has run a live batch this recently expects another.
LIVE_SECONDS = 2
_SLICES = 4


class Sliced:
    """Claimed entries, as slices of a quarter of a batch. They stay claimed until the last."""

    def __init__(self, queue: str, entries: Sequence[ClaimedEntry], max_items: int) -> None:
        self.queue = queue
        self.entry_ids = [entry.id for entry in entries]
        self.slices: deque[list[Work]] = deque()
        size, room = max(max_items // _SLICES, 1), 0
        for work in (work for entry in entries for work in entry.work):
            at = 0
            while at < len(work.block):
                if not room:
                    self.slices.append([])
                    room = size
                block = work.block.slice(at, at + room)
                self.slices[-1].append(replace(work, block=block))
                at, room = at + len(block), room - len(block)
