"""Times a candidate against the original in interleaved rounds, so that noise hits both alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median

from batchline.core.data.items import Block, join_alike
from workers.optimization.rows import renumbered

# How many times faster a candidate must be, in the geometric mean of its two gains.
MARGIN = 1.1
# After so many rounds it must have won so many. Chance does either about once in fifty times.
_WINS = {9: 8, 27: 20}
_LONE_SECONDS, _MIN_LONE_ITEMS, _MAX_LONE_ITEMS = 0.04, 3, 64
_BATCH_SECONDS, _MAX_BATCH_BYTES = 0.25, 32 * 2**20

# Runs some items, and returns how many seconds that took.
Timer = Callable[[Sequence[Block]], float]


@dataclass(frozen=True)
class Workload:
    """What each side does in a round: some items one at a time, and then one batch."""

    lone: Sequence[Block]
    batch: Sequence[Block]


@dataclass(frozen=True)
class Pace:
    """One side's seconds for a lone item, and for each item of a batch."""

    lone: float
    batched: float


@dataclass(frozen=True)
class Race:
    """The pace of the original and of a candidate in each round."""

    original: Sequence[Pace]
    candidate: Sequence[Pace]

    @property
    def latency_gain(self) -> float:
        return median(ours.lone / theirs.lone for ours, theirs in self._rounds)

    @property
    def throughput_gain(self) -> float:
        return median(ours.batched / theirs.batched for ours, theirs in self._rounds)

    @property
    def gain(self) -> float:
        return math.sqrt(self.latency_gain * self.throughput_gain)

    @property
    def is_faster(self) -> bool:
        """Return whether it gains the margin, and wins more rounds than chance explains."""
        wins = sum(a.lone * a.batched > b.lone * b.batched for a, b in self._rounds)
        return self.gain >= MARGIN and wins >= _WINS[len(self.original)]

    @property
    def _rounds(self) -> list[tuple[Pace, Pace]]:
        return list(zip(self.original, self.candidate, strict=True))


def plan_workload(original: Timer, items: Sequence[Block], most_items: int) -> Workload:
    """Choose work that takes the original a fraction of a second. `items` are single ones."""
    original(items[:1])
    count = int(_LONE_SECONDS / original(items[:1]))
    lone = list(islice(cycle(items), min(max(count, _MIN_LONE_ITEMS), _MAX_LONE_ITEMS)))
    item_bytes = sum(array.nbytes for array in items[0].tensors.values())
    most_items = min(most_items, max(_MAX_BATCH_BYTES // max(item_bytes, 1), 1))
    size = min(16, most_items)
    while True:
        batch = join_alike(renumbered(islice(cycle(items), size)))
        if size == most_items or original(batch) > _BATCH_SECONDS / 4:
            return Workload(lone, batch)
        size = min(4 * size, most_items)


def race(original: Timer, candidate: Timer, work: Workload) -> Race:
    """Time both in turn. A candidate that gains, but not in nearly every round, gets more."""
    sides: list[tuple[Timer, list[Pace]]] = [(original, []), (candidate, [])]
    result = Race(sides[0][1], sides[1][1])
    # A compiled model prepares itself for each new shape.
    _pace(candidate, work)
    for rounds in _WINS:
        while len(result.original) < rounds:
            for timer, paces in sides:
                paces.append(_pace(timer, work))
            sides.reverse()
        if result.is_faster or result.gain < MARGIN:
            break
    return result


def usual_pace(paces: Sequence[Pace]) -> Pace:
    return Pace(median(pace.lone for pace in paces), median(pace.batched for pace in paces))


def _pace(timer: Timer, work: Workload) -> Pace:
    # The other side's threads spin for a while after its turn, and have filled the caches.
    timer(work.lone[:1])
    lone = median(timer([item]) for item in work.lone)
    return Pace(lone, timer(work.batch) / sum(map(len, work.batch)))
