"""Claims entries from the queues for a worker, and settles them with their results."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, get_args

import msgspec
import redis
from msgspec.structs import replace

from batchline.core.data.items import Block
from batchline.core.errors import InvalidOutput, Unavailable
from batchline.store import keys
from batchline.store.connection import REDIS_ERRORS
from batchline.store.pipelined import PipelinedConnection
from batchline.store.queue import messages
from batchline.store.queue.messages import EntryPart
from batchline.store.queue.settlements import Settlement, Work
from batchline.store.queue.shared_blobs import SharedBlob, read_shared_blob
from batchline.store.scripts import (
    CLAIM,
    CONSUMER,
    RESULT_PIECE,
    SETTLE,
    SETTLE_STORED,
    STORE_RESULTS,
)

# The most bytes in a claim, unless its first entry is larger.
CLAIM_BYTES = 64 * 2**20
# How often large results may fail to reach a Redis that answers everything else.
_MAX_TRIES = 3
_UNDELIVERED = InvalidOutput("the result is too large to be sent to Redis")
_NO_MEMORY = InvalidOutput("the result is too large for the memory that Redis has left")


class Unregistered(Exception):
    """Redis does not know this consumer: it lost its data, or the lease ran out."""


class NewerEntry(Unregistered):
    """A claimed entry has a format that this release cannot read. It must be handed back."""

    def __init__(self, format: int) -> None:
        super().__init__(format)
        self.format = format


class EntryState(msgspec.Struct, gc=False):
    """What Redis records about an entry beside its body. `since` is when it was queued, in ms."""

    items: int
    since: int
    blobs: str
    key: str = ""
    # Where results go: a web process's address; if empty, the stored request.
    reply: str = ""
    # The requests whose callers no longer wait.
    abandoned: str = ""
    # Where to find the blobs that are not in Redis.
    shared_blobs: dict[str, SharedBlob] = msgspec.field(default_factory=dict, name="loans")
    # Set once a process has died holding the entry. Items before `position` are done, and the
    # one there has been running alone at `deaths` deaths.
    suspect: bool = False
    position: int = 0
    deaths: int = 0


class ClaimedEntry(msgspec.Struct, gc=False):
    """An entry that a consumer has claimed, with its items decoded."""

    id: str
    state: EntryState
    work: list[Work]


class Claim(msgspec.Struct, gc=False):
    """The entries that one claim returned. They are all from one queue, and there may be none.

    `cold` lists the uids of versions that have work but are not loaded here. `more` says whether
    further work waits.
    """

    queue: str
    entries: list[ClaimedEntry]
    cold: list[str]
    more: bool


class Consumer:
    """Claims and settles entries for one registered consumer. Each thread has its own.

    Settling twice is harmless, so a failed call can be made again. `log` gets the queue and the
    work of each claimed part that is meant for the prediction log.
    """

    def __init__(
        self,
        client: redis.Redis,
        consumer: str,
        pool: str,
        max_bytes: int = CLAIM_BYTES,
        log: Callable[[str, Work], None] | None = None,
    ) -> None:
        self._connection = PipelinedConnection(
            client, [CLAIM, CONSUMER, SETTLE, SETTLE_STORED, STORE_RESULTS, RESULT_PIECE]
        )
        self._log = log
        self._failed_tries = 0
        self.consumer = consumer
        self._pool = pool
        self._wake = keys.wake(consumer)
        self._me = {"consumer": consumer, "pool": pool, "max_bytes": max_bytes}
        self._decode_state = msgspec.json.Decoder(EntryState).decode

    def claim(
        self,
        lanes: Sequence[str],
        settling: Settlement | None,
        wait: float = 0,
        full: Sequence[str] = (),
        capacities: Mapping[str, int] = {},
        busy: bool = False,
    ) -> Claim:
        """Settle, wait up to `wait` seconds to be woken, and claim, in one round trip.

        Versions whose uids are in `full` are passed over. `capacities` raises the number of items
        to take, by queue. A `busy` consumer is not listed as idle, even if it claims nothing.
        Raises Unregistered if Redis does not know the consumer.
        """
        commands = []
        if settling:
            if settling.is_large:
                self._send_ahead(settling)
            commands.append(settling.command(self.consumer, self._pool if wait else ""))
        if wait:
            commands.append((b"BLPOP", self._wake, wait))
        args = self._me | {
            "lanes": lanes,
            "full": " ".join(full),
            "capacities": capacities,
            "busy": busy,
        }
        return self._read(self._connection.exchange(*commands, CLAIM.command(args))[-1])

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds` to be woken, after a claim that found nothing."""
        self._connection.exchange((b"BLPOP", self._wake, seconds))

    def top_up(self, queue: str, capacity: int) -> tuple[list[ClaimedEntry], bool]:
        """Claim up to `capacity` more items of one queue, and say whether its version has more."""
        args = self._me | {"top_up": queue, "capacity": capacity, "lanes": get_args(keys.Lane)}
        claim = self._read(self._connection.exchange(CLAIM.command(args))[0])
        return claim.entries, claim.more

    def live_waits(self) -> bool:
        """Return whether the pool has unclaimed live work. This is far cheaper than a claim."""
        return bool(self._connection.exchange((b"EXISTS", keys.ready(self._pool, "live")))[0])

    def notice_abandoned(self, queue: str, entries: Sequence[ClaimedEntry]) -> None:
        """Mark the work that was cancelled or given up since it was claimed."""
        (states,) = self._connection.exchange(
            (b"HMGET", keys.entries(queue), *(e.id for e in entries))
        )
        for entry, state in zip(entries, states, strict=True):
            entry.work = _marked(entry.work, state and self._decode_state(state))

    def settle(self, settlement: Settlement) -> bool:
        """Deliver a settlement's results and finish its entries.

        Return False if it records the progress of an entry that is no longer this consumer's.
        """
        if settlement.is_large:
            self._send_ahead(settlement)
        return bool(self._connection.exchange(settlement.command(self.consumer))[0])

    def settle_and_wake(self, settlement: Settlement | None) -> None:
        """Settle, and end the wait of the thread that claims for this consumer."""
        if settlement and settlement.is_large:
            self._send_ahead(settlement)
        settling = [settlement.command(self.consumer)] if settlement else []
        wake = CONSUMER.command({"action": "wake", "consumer": self.consumer})
        self._connection.exchange(*settling, wake)

    def close(self) -> None:
        self._connection.close()

    def _send_ahead(self, settlement: Settlement) -> None:
        """Deliver large results or, if Redis is up and cannot take them, errors in their place."""
        started = time.monotonic()
        try:
            settlement.send_ahead(self._connection.exchange)
        except redis.exceptions.OutOfMemoryError:
            # A job would send its items again, for ever if their results can never fit.
            waits = settlement.queue.endswith(":live")
            settlement.give_up(Unavailable("Redis is out of memory") if waits else _NO_MEMORY)
        except REDIS_ERRORS:
            # A try does not count while Redis takes no write at all.
            self._connection.exchange((b"DEL", keys.blob("none")))
            self._failed_tries += 1
            if self._failed_tries < _MAX_TRIES:
                raise
            settlement.give_up(_UNDELIVERED)
        self._failed_tries = 0
        settlement.seconds += time.monotonic() - started

    def _read(self, reply: Any) -> Claim:
        if reply is None:
            raise Unregistered
        redis_ms, queue, found, cold, more = reply
        # Deadlines are kept on Redis's clock, so the machines' own clocks may disagree.
        offset = time.monotonic() - redis_ms / 1000
        entries = []
        for entry_id, state_json, body, awaited in found:
            # A body is a short MessagePack array, whose first element is a small integer.
            if body[1] > messages.FORMAT:
                raise NewerEntry(body[1])
            state = self._decode_state(state_json)
            blobs = (self._blobs(state) if state.blobs else {}) if awaited else None
            since = state.since / 1000 + offset
            work = [_work(part, state, since, blobs) for part in messages.decode_entry(body).parts]
            if self._log and not state.reply:
                for each in work:
                    if each.log_as and each.request not in state.abandoned:
                        self._log(queue.decode(), each)
            if state.abandoned:
                work = _marked(work, state)
            entries.append(ClaimedEntry(entry_id.decode(), state, work))
        return Claim(queue.decode(), entries, [uid.decode() for uid in cold], bool(more))

    def _blobs(self, state: EntryState) -> dict[str, bytes] | None:
        """Read an entry's blobs. Return None if one has gone, as when the entry is dropped."""
        names = state.blobs.split()
        if state.shared_blobs:
            values: list[Any] = [read_shared_blob(name, state.shared_blobs[name]) for name in names]
        else:
            (values,) = self._connection.exchange((b"MGET", *names))
        return None if None in values else dict(zip(names, values, strict=True))


def _work(
    part: EntryPart, state: EntryState, since: float, blobs: Mapping[str, bytes] | None
) -> Work:
    tensors = {} if blobs is None else messages.unpack(part.tensors, blobs)
    parameters = msgspec.json.decode(part.parameters) if part.parameters else {}
    block = Block(part.indexes, tensors, parameters)
    deadline = since + part.timeout_ms / 1000
    gone = blobs is None
    return Work(
        part.request,
        state.reply,
        block,
        part.outputs,
        since,
        deadline,
        gone,
        state.key,
        part.merged,
        part.traceparent,
        part.log_as,
    )


def _marked(claimed: Sequence[Work], state: EntryState | None) -> list[Work]:
    """Return the same items in order, with those that nobody waits for marked as abandoned."""
    marked = []
    for work in claimed:
        if not (state and state.abandoned):
            work.abandoned |= not state
            marked.append(work)
            continue
        stop, shares = 0, work.shares(work.block.indexes)
        for left, run in groupby(shares, lambda share: share[0] in state.abandoned):
            start, stop = stop, stop + sum([len(own) for _, own in run])
            block = work.block.slice(start, stop)
            marked.append(replace(work, block=block, abandoned=work.abandoned or left))
    return marked
