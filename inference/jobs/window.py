"""Limits how many of a job's rows are queued at once."""

from batchline.core.config.version_config import Batching

# Enough to bridge the feeder's pauses, and little for a stored request to wait behind.
_QUEUED_SECONDS = 1.5
_MEASURE_SECONDS = 0.1
_MAX_BYTES = 64 * 2**20
_MAX_ROWS = 2**15
_PIECES = 4


class JobWindow:
    """A flow-control window, sized to the rows that the workers finish in `_QUEUED_SECONDS`.

    It holds two batches for each worker or more, unless it `leaves_room`, but never over half of
    the queue's limits.
    """

    def __init__(self, batching: Batching, now: float) -> None:
        self.batching = batching
        self.workers = 1
        # Set if a row may hold its place in a rolling batch for minutes. The job then takes only
        # half of the places, so that a live item need not wait for one.
        self.leaves_room = False
        # The larger of a row's inputs and its result.
        self.row_bytes = 1.0
        self._rate = 0.0
        self._since, self._ended = now, 0

    def observe(self, rows: int, now: float) -> None:
        """Update the measured rate with `rows` that have just finished."""
        self._ended += rows
        if now - self._since >= _MEASURE_SECONDS:
            self._rate = self._ended / (now - self._since)
            self._since, self._ended = now, 0

    @property
    def rows(self) -> int:
        """Return how many rows may be queued at once."""
        batching = self.batching
        wanted = max(self._rate * _QUEUED_SECONDS, 2 * batching.max_items * max(self.workers, 1))
        if self.leaves_room:
            wanted = batching.max_items / 2 * max(self.workers, 1)
        fit = min(batching.max_queued_bytes / 2, _MAX_BYTES) / self.row_bytes
        return max(int(min(wanted, fit, batching.max_queued_items / 2, _MAX_ROWS)), 1)

    @property
    def piece_rows(self) -> int:
        """Return how many rows to send at a time: whole batches, if the window holds one."""
        batch = self.batching.max_items
        return min(max(self.rows // _PIECES // batch, 1) * batch, self.rows)
