"""One turn of one version: claimed work goes in, and each request gets its own results back."""

import logging
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from msgspec.structs import replace

from batchline.core.errors import BatchlineError, InvalidInput
from batchline.core.items import Block
from batchline.store.claims import Settlement, Work
from batchline.store.counters import Counters
from inference.metrics import BATCH_SIZE, COMPUTE_TIME, QUEUE_TIME
from workers.board import Board
from workers.execute import Executor
from workers.shelf import Held

logger = logging.getLogger(__name__)


class Turn:
    def __init__(
        self, held: Held, board: Board, counters: Counters, settlement: Settlement
    ) -> None:
        self._held = held
        self._board = board
        self._counters = counters
        self._settlement = settlement

    def run(self, claimed: Sequence[Work]) -> None:
        """Give every item one result. Overdue and abandoned ones never reach the model."""
        started = time.monotonic()
        model = self._held.model
        wanted = []
        for work in claimed:
            if reason := work.reason_to_skip(started):
                self._settlement.fail(work, work.block.indexes, reason)
            elif isinstance(model, BatchlineError):
                self.fail(work, work.block.indexes, model)
            else:
                wanted.append(work)
        if wanted and isinstance(model, Executor):
            self._execute(model, wanted, started)
        self._settlement.seconds = time.monotonic() - started

    def fail(self, work: Work, indexes: list[int], error: BatchlineError) -> None:
        if not isinstance(error, InvalidInput):
            fields = {"request_id": work.request, "version": self._held.name, "items": indexes}
            logger.warning("%s: %s", error.code, error, extra=fields)
        self._settlement.fail(work, indexes, error)

    def _execute(self, executor: Executor, wanted: Sequence[Work], started: float) -> None:
        counts = self._counters.of(self._held.name)
        timeout = executor.version.config.batching.run_timeout_ms / 1000

        @contextmanager
        def watch(size: int) -> Iterator[None]:
            began = time.monotonic()
            self._board.run_deadline = began + timeout
            try:
                yield
            finally:
                ended = time.monotonic()
                self._board.run_deadline = ended + timeout
                COMPUTE_TIME.observe(counts, ended - began)
                BATCH_SIZE.observe(counts, size)

        # The executor sees the items of all requests numbered from 0; `starts` leads back.
        blocks, starts, total = [], [], 0
        for work in wanted:
            size = len(work.block.indexes)
            numbers = list(range(total, total + size))
            blocks.append(Block(numbers, work.block.tensors, work.block.parameters))
            starts.append(total)
            total += size
            QUEUE_TIME.observe(counts, max(started - work.since, 0), size)
        self._board.run_deadline = started + timeout
        results = executor.run(blocks, watch)
        self._board.run_deadline = 0
        self._settlement.ran += total

        for number, error in results.errors.items():
            owner = bisect_right(starts, number) - 1
            self.fail(wanted[owner], [wanted[owner].block.indexes[number - starts[owner]]], error)
        for block in results.blocks:
            for owner, begin, end in _runs(block.indexes, starts):
                own, first = wanted[owner].block.indexes, starts[owner]
                indexes = [own[number - first] for number in block.indexes[begin:end]]
                tensors = {name: array[begin:end] for name, array in block.tensors.items()}
                self._settlement.succeed(wanted[owner], indexes, tensors)


def one_by_one(claimed: Sequence[Work], skip: int) -> Iterator[tuple[int, Work]]:
    """Each item after the first `skip` as work of its own, with its position."""
    singles = (
        replace(work, block=work.block.slice(at, at + 1))
        for work in claimed
        for at in range(len(work.block))
    )
    return islice(enumerate(singles), skip, None)


def _runs(numbers: Sequence[int], starts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Stretches of `numbers` that belong to one owner: the owner, and where they begin and end."""
    owner, begin = bisect_right(starts, numbers[0]) - 1, 0
    for at, number in enumerate(numbers):
        following = bisect_right(starts, number) - 1
        if following != owner:
            yield owner, begin, at
            owner, begin = following, at
    yield owner, begin, len(numbers)
