"""Gathers a worker's results, and sends them to Redis in one command or, if large, in several."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

import msgspec

from batchline.core.data.items import Block
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BatchlineError, Cancelled, InvalidOutput
from batchline.store import keys
from batchline.store.queue import messages
from batchline.store.queue.messages import (
    MAX_RESULT_BYTES,
    PIECE_BYTES,
    TOO_LARGE,
    LargeReply,
    Outcome,
    Share,
)
from batchline.store.results.stored_requests import OVERDUE
from batchline.store.scripts import RESULT_PIECE, SETTLE, SETTLE_STORED, STORE_RESULTS, Command

_ABANDONED = Cancelled("the caller no longer waits")
# A stored item's result passes through Redis in one piece.
_MAX_ITEM_BYTES = 256 * 2**20
_ITEM_TOO_LARGE = InvalidOutput(f"the result is larger than {_MAX_ITEM_BYTES} bytes")


class Work(msgspec.Struct, gc=False):
    """Some claimed items of an `EntryPart`, which explains `request`, `merged` and `log_as`.

    Times are on this process's monotonic clock.
    `reply` is the address of the web process that waits, and is empty for a stored request.
    """

    request: str
    reply: str
    block: Block
    outputs: tuple[str, ...]
    since: float
    deadline: float
    abandoned: bool
    # Whose items they are: an API key's id, or a job's.
    key: str
    merged: list[Share] = []
    traceparent: str = ""
    log_as: str = ""

    def shares(self, indexes: list[int]) -> list[Share]:
        """Return whose these items are, in the same order: each request, with its own indexes."""
        if not self.merged:
            return [(self.request, indexes)]
        owned = [(request, index) for request, own in self.merged for index in own]
        runs = groupby(map(owned.__getitem__, indexes), itemgetter(0))
        return [(request, [index for _, index in run]) for request, run in runs]

    def recipients(self, indexes: list[int]) -> list[Share]:
        """Return the submissions that await these items, each with its own indexes."""
        return [(self.request, indexes)] if self.request else self.shares(indexes)

    def reason_to_skip(self, now: float) -> BatchlineError | None:
        """Return the error to give in place of a run, if the items are overdue or abandoned."""
        return OVERDUE if now >= self.deadline else _ABANDONED if self.abandoned else None


class Settlement:
    """Collects the results to deliver, the entries that they finish, and those to put back.

    `seconds` is the compute time that the queue is charged, and `ran` the number of items run.
    """

    def __init__(self, queue: str, finished: Sequence[str] = ()) -> None:
        self.queue = queue
        self.finished = finished
        self.returned: list[str] = []
        # Whether the returned entries become suspects, because a process died with them.
        self.died = False
        self.seconds = 0.0
        self.ran = 0
        # How many of this version's items the worker would run in one short turn.
        self.quick_items = 0
        self.progress: dict[str, object] | None = None
        self._bytes = 0
        self._replies: dict[str, list[Outcome]] = {}
        # A request, some of its items and their outcome's code; and a value for each item.
        self._stored: list[tuple[tuple[str, list[int], str], list[bytes]]] = []

    @property
    def is_large(self) -> bool:
        """Return whether the results must go through `send_ahead`, before `command`."""
        return self._bytes > PIECE_BYTES

    def succeed(self, work: Work, indexes: list[int], tensors: Tensors) -> None:
        """Add the outputs of some items. Each tensor has a row for each of `indexes`."""
        if work.outputs:
            tensors = {name: tensors[name] for name in work.outputs if name in tensors}
        if work.reply:
            packed = messages.pack(tensors)
            for tensor in packed:
                self._bytes += len(tensor.data)
            outcome = Outcome(work.request, indexes, packed)
            if not work.request:
                whole = indexes == list(range(sum([len(own) for _, own in work.merged])))
                outcome.merged = work.merged if whole else work.shares(indexes)
            self._replies.setdefault(work.reply, []).append(outcome)
            return
        values = []
        for at, index in enumerate(indexes):
            row = messages.pack({name: array[at : at + 1] for name, array in tensors.items()})
            values.append(messages.encode_outcomes([Outcome("", [index], row)]))
        if max(map(len, values), default=0) > _MAX_ITEM_BYTES:
            self.fail(work, indexes, _ITEM_TOO_LARGE)
        else:
            self._bytes += sum(map(len, values))
            self._stored.append(((work.request, indexes, "ok"), values))

    def fail(self, work: Work, indexes: list[int], error: BatchlineError) -> None:
        """Add one error as the result of some items."""
        if work.reply:
            outcomes = [messages.failed(*share, error) for share in work.recipients(indexes)]
            self._replies.setdefault(work.reply, []).extend(outcomes)
        else:
            self._stored.append(_stored_failure(work.request, indexes, error))

    def record_progress(self, entry_id: str, position: int, running: bool) -> None:
        """Note how far a suspect entry has got, so that a crash is blamed on the right item."""
        self.progress = {"id": entry_id, "position": position, "running": running}

    def command(self, consumer: str, resting_in: str = "") -> Command:
        """Return the command that settles all this in one step.

        `resting_in` names the pool in which the consumer will then wait for work.
        """
        replies = [
            messages.encode_outcomes(each, self.quick_items) for each in self._replies.values()
        ]
        args = {
            "consumer": consumer,
            "queue": self.queue,
            "finished": self.finished,
            "seconds": self.seconds,
            "ran": self.ran,
            "progress": self.progress or False,
            "resting_in": resting_in or False,
            "replies": list(self._replies),
        }
        if self.returned:
            args |= {"returned": self.returned, "died": self.died}
        if self._stored:
            args["stored"] = [heading for heading, _ in self._stored]
            values = [value for _, values in self._stored for value in values]
            return SETTLE_STORED.command(args, [*values, *replies])
        return SETTLE.command(args, replies)

    def send_ahead(self, send: Callable[[Command], object]) -> None:
        """Deliver the results in commands of a few megabytes, so that Redis never stalls on one.

        What has been sent is forgotten, so after an error a second call sends only the rest.
        """
        while self._stored:
            (request, indexes, code), values = self._stored[-1]
            count = max(PIECE_BYTES // max(map(len, values), default=1), 1)
            stored = [(request, indexes[:count], code)]
            send(STORE_RESULTS.command({"stored": stored}, values[:count]))
            self._stored.pop()
            if values[count:]:
                self._stored.append(((request, indexes[count:], code), values[count:]))
        for address, outcomes in list(self._replies.items()):
            outcomes[:] = sorted(_apart(outcomes), key=lambda outcome: outcome.request)
            for run in [list(run) for _, run in groupby(outcomes, lambda each: each.request)]:
                _send_reply(address, run, send)
                del outcomes[: len(run)]
            del self._replies[address]
        self._bytes = 0

    def give_up(self, error: BatchlineError) -> None:
        """Put `error` in the place of each result that has not been sent."""
        self._stored = [_stored_failure(*heading[:2], error) for heading, _ in self._stored]
        for outcomes in self._replies.values():
            shares = [s for each in outcomes for s in each.merged or [(each.request, each.indexes)]]
            outcomes[:] = [messages.failed(*share, error) for share in shares]
        self._bytes = 0


def _apart(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """Yield the same results with one request in each, as the limit on their size is for one."""
    for outcome in outcomes:
        if not outcome.merged:
            yield outcome
            continue
        for request, block in outcome.blocks():
            yield Outcome(request, block.indexes, messages.pack(block.tensors))


def _stored_failure(
    request: str, indexes: list[int], error: BatchlineError
) -> tuple[tuple[str, list[int], str], list[bytes]]:
    values = [messages.encode_outcomes([messages.failed("", [index], error)]) for index in indexes]
    return (request, indexes, error.code), values


def _send_reply(address: str, outcomes: list[Outcome], send: Callable[[Command], object]) -> None:
    """Write one request's results to a blob, and with its last piece tell the web process."""
    request, indexes = outcomes[0].request, [i for each in outcomes for i in each.indexes]
    if _size(outcomes) > MAX_RESULT_BYTES:
        outcomes = [messages.failed(request, indexes, TOO_LARGE)]
    message, blob = messages.encode_outcomes(outcomes), keys.blob(os.urandom(12).hex())
    reply = messages.encode_large(LargeReply(messages.FORMAT, request, blob, len(message)))
    for start in range(0, len(message), PIECE_BYTES):
        end = start + PIECE_BYTES
        args = {"blob": blob, "address": end >= len(message) and address}
        send(RESULT_PIECE.command(args, [message[start:end], reply]))


def _size(outcomes: Iterable[Outcome]) -> int:
    return sum(len(tensor.data) for outcome in outcomes for tensor in outcome.tensors)
