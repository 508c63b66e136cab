"""Decides when a model process leaks, on one kind of memory. Nothing here measures or acts."""

from dataclasses import dataclass
from typing import NamedTuple

_LEAST_RISE_BYTES = 2**20
# Fewer rises are steps, such as a late import or a first large batch.
_RISES_OF_A_LEAK = 3
# After this many replacements, a version's process may grow this many times as far.
_TRIALS = {1: 2, 4: 4, 16: 16, 64: 64}


class Room(NamedTuple):
    """The state of one kind of memory, in bytes."""

    # What all of the worker's models hold, and may hold.
    held: int
    budget: int
    # Those of the machine, container or GPU, whoever uses it.
    free: int
    total: int


@dataclass
class Growth:
    """How one process has grown since it was loaded, from readings between its batches."""

    start: int
    grown: int = 0
    rises: int = 0
    last_rise: int = 0

    def rose_to(self, held: int) -> bool:
        """Record a reading, and return whether it is a new peak by more than noise."""
        peak = self.start + self.grown
        if held - peak < max(peak // 100, _LEAST_RISE_BYTES):
            return False
        self.grown, self.rises, self.last_rise = held - self.start, self.rises + 1, held - peak
        return True


@dataclass
class LeakHistory:
    """What is known of one version's leaks, across its processes.

    A cache that is filling looks like a leak until it is full. So after the first replacement, and
    ever more rarely from then on, the next process gets a trial with more room. If it levels off
    there, it stays.
    """

    replacements: int = 0
    grown: int = 0

    def must_replace(self, growth: Growth, room: Room) -> bool:
        """Return whether to replace a process that has just risen.

        It must have risen again and again, and either have taken the worker past its budget by
        growing a quarter of it, or be about to use up the memory that is left.
        """
        if growth.rises < _RISES_OF_A_LEAK:
            return False
        trial = _TRIALS.get(self.replacements, 0)
        reserve = max(room.total // (20 if trial else 10), 2 * growth.last_rise)
        if room.free < reserve and growth.grown > room.total // 100:
            return True
        return room.held > room.budget and growth.grown > max(room.budget // 4, trial * self.grown)

    def record_replacement(self, growth: Growth) -> None:
        if self.replacements not in _TRIALS:
            self.grown = growth.grown
        self.replacements += 1
