"""Chooses how many items go into each request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from batchline.client.results import Result
from batchline.core.errors import DeadlineExceeded

# A request that takes this long spends next to nothing on its trip.
_AIMED_SECONDS = 1.0
# A version's deadline, unless its config sets another.
_USUAL_TIMEOUT_MS = 30_000
# Even a slow model answers the first request in time.
_FEWEST, _FIRST = 16, 128
# With two in flight, they fit a version's queue, which holds 10,000 items by default.
_MOST = 4096


@dataclass
class RequestSize:
    """The number of items for the next request. It stays below any that was too large."""

    items: int
    _most: int = _MOST

    def refused(self, items: int) -> None:
        """Note that the server found a request of so many items too large."""
        self._most = min(self._most, max(items // 2, 1))
        self.items = min(self.items, self._most)

    def answered(self, results: Sequence[Result], seconds: float) -> None:
        """Note how long a request took."""


class AdaptiveSize(RequestSize):
    """A size that grows with the model's speed, and shrinks only when a deadline comes near.

    A wait in a queue, or for a distant model, is as long for a smaller request.
    """

    def __init__(self, timeout_ms: int | None) -> None:
        super().__init__(_FIRST)
        self._longest = (timeout_ms or _USUAL_TIMEOUT_MS) / 1000 / 4
        self._fastest = math.inf

    def answered(self, results: Sequence[Result], seconds: float) -> None:
        if any(isinstance(result.error, DeadlineExceeded) for result in results):
            self._longest = min(self._longest, seconds / 4)
        self._fastest = min(self._fastest, seconds)
        aimed = min(max(_AIMED_SECONDS, 2 * self._fastest), self._longest)
        fitting = int(len(results) * aimed / max(seconds, 1e-6))
        fewest = _FEWEST if seconds > self._longest else self.items
        self.items = min(max(fitting, fewest), self._most)
