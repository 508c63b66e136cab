"""Describes what `dispatch` is asked to run, and on whose behalf."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from batchline.core.data.items import Items, split_evenly
from batchline.core.pipelines.plan import Plan
from batchline.core.versions import Version
from batchline.store.keys import Lane
from batchline.store.queue.submissions import StorageRecord
from inference.pipelines.run import Deliver
from inference.pipelines.trace import Trace
from inference.quality.log.entry import Source
from inference.serving.cancellation import DisconnectWaiter


class Origin(msgspec.Struct, frozen=True):
    """Says who sends a request, which decides its lane and how its results are recorded."""

    lane: Lane
    # A client waits for the reply, or for word that its request is stored.
    has_caller: bool = False
    # Its results are counted, and its failures are logged, by this process.
    recorded: bool = False
    # The results of its pipeline's steps are counted under the steps' own versions.
    counts_steps: bool = False
    # Set if this process puts its results in the prediction log, for a version that keeps one.
    logged_as: Source | None = None


LIVE = Origin("live", has_caller=True, recorded=True, counts_steps=True, logged_as="live")
# Only the invalid items have results here. Redis records the others when it stores theirs.
STORED = Origin("background", has_caller=True, recorded=True, logged_as="stored")
# The run of a pipeline's stored request, whose results Redis records in the same way.
STORED_PIPELINE = Origin("background", counts_steps=True)
# The items of a stored request that waited in another Redis, which records their results too.
FORWARDED = Origin("background")
JOB = Origin("background", recorded=True, counts_steps=True)
# No user sent a shadow's copies or a gate's examples, so they are not recorded as traffic.
SHADOW = Origin("shadow", logged_as="shadow")
GATE = Origin("live")
PIPELINE_GATE = Origin("background")

# The default of fields that `dispatch` fills in. An empty value would cost each live call.
_SET_BY_DISPATCH: Any = None


class Identity(msgspec.Struct, gc=False):
    """Says by which ids callers know a request and its items. Its steps and copies share them."""

    # Several if requests were coalesced.
    request_ids: Sequence[str]
    count: int
    # Empty if the protocol has none.
    item_ids: Sequence[str]
    # The ids that callers of /v2 gave their requests; empty on other protocols.
    client_ids: Sequence[str | None]
    # When it came, in seconds since 1970.
    time: float
    # The inputs that the version which the caller named keeps out of the prediction log.
    excluded: Sequence[str] = ()

    def of_caller(self, at: int) -> "Identity":
        """Return the identity of one of the coalesced requests."""
        count, one = self.count // len(self.request_ids), slice(at, at + 1)
        items = self.item_ids[at * count : (at + 1) * count]
        return Identity(
            self.request_ids[one], count, items, self.client_ids[one], self.time, self.excluded
        )


class DispatchRequest(msgspec.Struct, eq=False):
    """A request to run checked items on a version. `dispatch` fills in `id` and `results`."""

    origin: Origin
    version: Version
    # The blocks are queued. The errors are those of invalid items, and go straight to `results`.
    items: Items
    # Whose share of the queue the items use: an API key's id, a job's name, or the gate's.
    key: str
    timeout_ms: int
    # The outputs to return; empty for all.
    outputs: tuple[str, ...] = ()
    # The key's limit in requests a second.
    rate: int | None = None
    # Set if several callers' requests were coalesced, each with as many items: their own ids.
    ids: Sequence[str] = ()
    # The epoch under which the key and the version were looked up. It is cleared once a queue
    # has found it current.
    epoch: str | None = None
    # Items that have not started are dropped when this returns.
    disconnected: DisconnectWaiter | None = None
    # Set for a stored request, which is only queued. Its results are kept in Redis.
    record: StorageRecord | None = None

    # Set if the version is a pipeline.
    plan: Plan | None = None
    trace: Trace | None = None
    # None for a job or a gate, which no caller sent and the prediction log leaves out.
    identity: Identity | None = None
    # Set for a pipeline's step: the request of the outermost pipeline, and the step's path in it.
    root: "DispatchRequest | None" = None
    step: str = ""
    # For a step: the inputs that the pipelines around it keep out of the prediction log.
    excluded: Sequence[str] = ()
    # Gets results as they arrive, in which case only a step that is logged keeps them in `results`.
    deliver: Deliver | None = None

    # Whether to wait out a full queue and to halve what is too large, rather than raise.
    retries: bool = False
    # Updates `version` and `plan` before each attempt. The timeout then starts again.
    renew: Callable[["DispatchRequest"], Awaitable[None]] | None = None
    # Added to the items' indexes in the failure log, so that a job's entries name its file's rows.
    first_index: int = 0
    # When the timeout started, on the monotonic clock.
    started: float = msgspec.field(default_factory=time.monotonic)

    # Stays empty if the request is refused before it is offered to a queue.
    id: str = ""
    results: Items = _SET_BY_DISPATCH
    # The indexes of the items that have no result yet.
    open: set[int] = _SET_BY_DISPATCH

    def by_caller(self, items: Items) -> list[tuple[str, Items]]:
        """Return each caller's request id, with its own share of these inputs or results."""
        if not self.ids:
            return [(self.id, items)]
        return list(zip(self.ids, split_evenly(items, len(self.ids)), strict=True))

    @property
    def private_inputs(self) -> tuple[str, ...]:
        """Return the inputs that its version, a pipeline around it or its champion leaves out."""
        log, identity = self.version.config.log, self.identity
        own, called = log.exclude if log else (), identity.excluded if identity else ()
        return (*own, *called, *self.excluded)

    @property
    def seconds_left(self) -> float:
        return self.started + self.timeout_ms / 1000 - time.monotonic()
