"""Chooses how many items go into each request."""

from dataclasses import dataclass

# A request that takes this long spends next to nothing on its trip, and is far from a timeout.
_AIMED_SECONDS = 1.0
_FEWEST, FIRST_ITEMS = 16, 1024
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

    def answered(self, items: int, seconds: float) -> None:
        """Note how long a request of so many items took."""


class AdaptiveSize(RequestSize):
    """A size that follows the model's speed."""

    def answered(self, items: int, seconds: float) -> None:
        fitting = int(items * _AIMED_SECONDS / max(seconds, 1e-6))
        self.items = min(max(fitting, _FEWEST), self._most)
