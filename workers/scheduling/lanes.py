"""Shares a worker's compute time between the live, background and shadow lanes."""

# With every lane busy, these are the shares. An idle lane's goes to the others.
SHARES = {"live": 0.85, "background": 0.12, "shadow": 0.03}


class Lanes:
    """Orders the lanes by weighted fair queueing. The first in `order` is owed the most time.

    After another lane's turn, live comes first whatever is owed. Otherwise one long live turn would
    make the callers of every other version wait while the debt was paid.
    """

    def __init__(self) -> None:
        self._used = dict.fromkeys(SHARES, 0.0)
        self.order = list(SHARES)

    def charge(self, lane: str, seconds: float) -> None:
        """Record time spent on `lane`, the first in `order` that had work."""
        start = self._used[lane]
        # A lane that was passed over had nothing to do, and saves nothing up.
        self._used = {name: max(used - start, 0.0) for name, used in self._used.items()}
        self._used[lane] = seconds / SHARES[lane]
        self.order = sorted(SHARES, key=self._used.__getitem__)
        if lane != "live":
            self.order.sort(key="live".__ne__)
