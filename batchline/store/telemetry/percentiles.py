"""Counts durations in narrow bins, from which percentiles are read.

Bins add up over processes, versions and time, which percentiles do not. Each is 9% wider than the
one before, so its middle is within 5% of any duration in it.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import TypedDict

# How many durations fell in each bin, by the bin's number.
Bins = Mapping[int, int]

_RATIO = 2 ** (1 / 8)
# The bins' upper bounds in seconds, from 10 microseconds to over a day.
_BOUNDS = [1e-5 * _RATIO**at for at in range(272)]


class Percentiles(TypedDict):
    """The times that half, 95% and 99% of all stayed within. They are null if there is no data."""

    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None


class Durations:
    """One kind of duration, whose bins are numbered from `first`."""

    def __init__(self, first: int) -> None:
        self._numbers = range(first, first + len(_BOUNDS) + 1)
        self._fields = [f"bin:{number}" for number in self._numbers]

    def observe(self, counts: Counter[str], seconds: float, times: int = 1) -> None:
        counts[self._fields[bisect_left(_BOUNDS, seconds)]] += times

    def percentiles(self, bins: Bins) -> Percentiles:
        own = sorted(number for number in bins if number in self._numbers)
        running = list(accumulate(bins[number] for number in own))

        def milliseconds(percent: int) -> float | None:
            if not own:
                return None
            at = own[bisect_left(running, running[-1] * percent / 100)] - self._numbers.start
            return float(f"{1000 * _BOUNDS[0] * _RATIO ** (at - 0.5):.3g}")

        return {"p50_ms": milliseconds(50), "p95_ms": milliseconds(95), "p99_ms": milliseconds(99)}


# A waiting caller's request, or one step of it, from being checked to having all its results.
LATENCY = Durations(1000)
# An item's wait before a worker started on it.
QUEUE_WAIT = Durations(2000)
# One call of the model.
MODEL_CALL = Durations(3000)
