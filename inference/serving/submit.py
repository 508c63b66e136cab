"""The one way in: resolve the version, check each item, queue those that pass."""

import asyncio
import logging
import sys
from collections.abc import Callable

import msgspec
from django.conf import settings

from batchline.core.data.items import Items
from batchline.core.errors import BatchlineError, RetryLater
from batchline.core.releases.policies import Challenged
from batchline.core.versions import Version
from batchline.store.queue.producer import StaleEpoch
from batchline.store.queue.submissions import Submission, new_id
from batchline.store.results.stored_requests import StoredHeader
from inference.experiments.traffic_split import Routing, TrafficSplit
from inference.observability import metrics
from inference.pipelines.trace import Trace
from inference.serving.auth import cached_pair, current_version, known_pair
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.context import serving_context
from inference.serving.dispatch import PipelineWay, Way
from inference.serving.storing import StoreRequest

logger = logging.getLogger(__name__)

# A body of this size takes long enough to check that the event loop should not wait for it.
_THREAD_BYTES = 2 * 2**20
_PLAIN = Way()


class CheckedRequest(msgspec.Struct):
    """What an edge makes of a request, once it knows the version."""

    # Checked against the version's signature, by `batchline.core.checks`.
    items: Items
    # From `check_output_names`; empty for all.
    outputs: tuple[str, ...] = ()
    timeout_ms: int | None = None
    # Needed only for a stored request.
    item_ids: list[str] = []
    trace: bool = False
    # How many callers' requests the items come from.
    requests: int = 1
    # For a stored request, and checked already.
    callback_url: str = ""


class Answer(msgspec.Struct):
    id: str
    version: Version
    call: CheckedRequest
    results: Items
    # A pipeline's: the version of each step, and the trace if the call asked for one.
    steps: dict[str, str] = {}
    trace: Trace | None = None


# Pure, since it runs again if the registry changed meanwhile. What it raises refuses the request.
Prepare = Callable[[Version], CheckedRequest]


async def submit(
    token: str,
    ref: str,
    prepare: Prepare,
    *,
    disconnected: DisconnectWaiter | None = None,
    keep: StoreRequest | None = None,
    size: int = 0,
    routing: Routing | None = None,
    split: TrafficSplit | None = None,
) -> Answer:
    """Run a request, and return when every item has its result.

    With `keep`, return as soon as it is stored, with only the invalid items' results. If no item
    is valid, nothing is queued. `size` is the body's length. If `disconnected` returns, or this
    coroutine is cancelled, items that have not started never reach the model. A caller that has
    made its own `split` gives that version's number in `ref`.
    """
    registry_cache = serving_context().registry_cache
    try:
        return await _attempt(
            token, ref, prepare, disconnected, keep, size, routing, split, registry_cache.epoch
        )
    except StaleEpoch as stale:
        registry_cache.observe(stale.epoch)
    # The caches are now newer than the request, so a further change need not hold it up.
    return await _attempt(token, ref, prepare, disconnected, keep, size, routing, split, None)


async def validate(token: str, ref: str, prepare: Prepare, size: int = 0) -> Answer:
    """The same checks with nothing queued. The results' blocks hold the inputs."""
    version = await current_version(token, ref)
    call = await asyncio.to_thread(prepare, version) if size >= _THREAD_BYTES else prepare(version)
    return Answer(new_id(), version, call, call.items)


async def _attempt(
    token: str,
    ref: str,
    prepare: Prepare,
    disconnected: DisconnectWaiter | None,
    keep: StoreRequest | None,
    size: int,
    routing: Routing | None,
    split: TrafficSplit | None,
    epoch: str | None,
) -> Answer:
    try:
        caller, version = known_pair(token, ref) or await cached_pair(token, ref)
        if type(version) is Challenged:
            split = TrafficSplit(version, routing, keep.idempotency_key if keep else "")
            version = split.version
        call = (
            prepare(version) if size < _THREAD_BYTES else await asyncio.to_thread(prepare, version)
        )
        way = _PLAIN
        if version.inspection.graph or call.trace:
            way = await PipelineWay.to(version, caller, call.trace, bool(keep))
        record, timeout_ms = None, version.timeout_ms
        if keep:
            header = StoredHeader(version.model, version.number, call.item_ids, steps=way.steps)
            record = keep.record(caller.id, ref, header, call.callback_url)
            timeout_ms = settings.BATCHLINE_REQUEST_TIMEOUT_SECONDS * 1000
        submission = Submission(
            new_id(),
            version,
            call.items,
            call.outputs,
            call.timeout_ms or timeout_ms,
            caller.id,
            caller.rate,
            "background" if keep else "live",
            epoch,
            record,
            call.requests,
        )
    except BatchlineError:
        await _confirm(epoch)
        raise
    here, name = serving_context(), str(version)
    try:
        if not (submission.open and await way.send(submission, disconnected)):
            await _confirm(epoch)
    except RetryLater as refusal:
        # The members of a crowd try again alone.
        if call.requests == 1:
            metrics.count_refusal(here.counters.of(name), refusal)
        raise
    finally:
        if split:
            split.ended(submission, sys.exception())
    metrics.count_results(here.counters.of(name), submission.results)
    if submission.results.errors or logger.isEnabledFor(logging.DEBUG):
        here.failures.note(submission.id, name, caller.id, submission.results.errors)
        _log(submission)
    return Answer(submission.id, version, call, submission.results, way.steps, way.trace)


async def _confirm(epoch: str | None) -> None:
    """Nothing reaches the queue, which would have checked the epoch, so check it here."""
    registry_cache = serving_context().registry_cache
    if epoch is not None and (await registry_cache.sync() or registry_cache.epoch != epoch):
        raise StaleEpoch(registry_cache.epoch)


def _log(submission: Submission) -> None:
    errors = submission.results.errors
    level = logging.INFO if len(errors) > len(submission.items.errors) else logging.DEBUG
    if logger.isEnabledFor(level):
        fields = {
            "request_id": submission.id,
            "version": str(submission.version),
            "key": submission.key,
            "items": submission.items.count,
            "errors": sorted({error.code for error in errors.values()}),
        }
        logger.log(
            level, "request stored" if submission.record else "request answered", extra=fields
        )
