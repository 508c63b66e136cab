"""Takes a request from any protocol: finds its version, checks its items and dispatches them."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Sequence

import msgspec
from django.conf import settings

from batchline.core.data.items import Items
from batchline.core.errors import BadRequest, BatchlineError
from batchline.core.pipelines.plan import Plan
from batchline.core.releases.policies import Challenged
from batchline.core.request_ids import request_id
from batchline.core.versions import Version
from batchline.store.queue.pipeline_consumer import DRIVERS_POOL
from batchline.store.queue.producer import StaleEpoch
from batchline.store.results.stored_requests import StoredHeader
from inference.experiments.traffic_split import Routing, TrafficSplit
from inference.pipelines.stored import driver
from inference.pipelines.trace import Trace
from inference.quality.log.entry import is_sampled
from inference.serving.auth import cached_pair, current_version, known_pair
from inference.serving.cancellation import DisconnectWaiter
from inference.serving.context import serving_context
from inference.serving.dispatch import dispatch
from inference.serving.dispatch_request import LIVE, STORED, DispatchRequest, Identity
from inference.serving.storing import StoreRequest
from registry.auth.keys import Caller
from registry.versions.pipelines import current_plan

logger = logging.getLogger(__name__)

# A body of this size takes long enough to check that the event loop should not wait for it.
_THREAD_BYTES = 2 * 2**20
_NO_STEPS: dict[str, str] = {}


class CheckedRequest(msgspec.Struct):
    """A request that a protocol handler has decoded and checked against a version."""

    # Checked against the version's signature, by `batchline.core.data.checks`.
    items: Items
    # From `check_output_names`; empty for all.
    outputs: tuple[str, ...] = ()
    timeout_ms: int | None = None
    # Empty if the protocol has none. A stored request needs them.
    item_ids: list[str] = []
    trace: bool = False
    # Only for a stored request. The protocol handler has checked it.
    callback_url: str = ""
    # The id that a caller of /v2 gave its request, for each one that is coalesced.
    client_ids: Sequence[str | None] = ()
    # False if the items are the server's own question, which the prediction log leaves out.
    from_caller: bool = True


class Answer(msgspec.Struct):
    """The results of a request, with the version that gave them and the request as checked."""

    id: str
    version: Version
    checked: CheckedRequest
    results: Items
    # Only for a pipeline: the version of each step, and the trace if the caller asked for one.
    steps: dict[str, str] = {}
    trace: Trace | None = None


# Decodes a request's body and checks it against a version. What it raises refuses the request.
# It must be pure, since it runs again if the registry changed meanwhile.
Prepare = Callable[[Version], CheckedRequest]


class _IncomingRequest(msgspec.Struct):
    """The arguments of `submit`, kept together because a request may be attempted twice."""

    token: str
    ref: str
    prepare: Prepare
    disconnected: DisconnectWaiter | None
    store: StoreRequest | None
    size: int
    routing: Routing | None
    split: TrafficSplit | None
    ids: Sequence[str]
    # The registry cache's epoch when the request came, or None if it need not be checked.
    epoch: str | None


async def submit(
    token: str,
    ref: str,
    prepare: Prepare,
    *,
    disconnected: DisconnectWaiter | None = None,
    store: StoreRequest | None = None,
    size: int = 0,
    routing: Routing | None = None,
    split: TrafficSplit | None = None,
    ids: Sequence[str] = (),
) -> Answer:
    """Run a request, and return when every item has its result.

    `token` is the API key, `ref` names the version, and `size` is the body's length. If no item is
    valid, nothing is queued. If `disconnected` returns, or this coroutine is cancelled, items that
    have not started never reach the model.

    With `store`, return as soon as the request is stored, with only the invalid items' results.
    `routing` gives the key by which a canary is chosen. A caller that has made its own `split`
    gives that version's number in `ref`. With `ids`, `prepare` gives the items of that many
    coalesced requests, which must be tried again one by one if this raises.
    """
    registry_cache = serving_context().registry_cache
    incoming = _IncomingRequest(
        token, ref, prepare, disconnected, store, size, routing, split, ids, registry_cache.epoch
    )
    try:
        return await _attempt(incoming)
    except StaleEpoch as stale:
        registry_cache.observe(stale.epoch)
    # The cache is now newer than the request, so a further change need not hold it up.
    incoming.epoch = None
    return await _attempt(incoming)


async def validate(token: str, ref: str, prepare: Prepare, size: int = 0) -> Answer:
    """Check a request as `submit` does, and queue nothing. The results hold the checked inputs."""
    version = await current_version(token, ref)
    checked = (
        await asyncio.to_thread(prepare, version) if size >= _THREAD_BYTES else prepare(version)
    )
    return Answer(request_id(), version, checked, checked.items)


async def _attempt(incoming: _IncomingRequest) -> Answer:
    """Look up the key and the version in the cache, check the items, and dispatch them.

    Raise `StaleEpoch`, with nothing run, if the cache turns out to have been out of date.
    """
    token, ref, store, split = incoming.token, incoming.ref, incoming.store, incoming.split
    try:
        caller, version = known_pair(token, ref) or await cached_pair(token, ref)
        if type(version) is Challenged:
            split = TrafficSplit(version, incoming.routing, store.idempotency_key if store else "")
            version = split.version
        if incoming.size < _THREAD_BYTES:
            checked = incoming.prepare(version)
        else:
            checked = await asyncio.to_thread(incoming.prepare, version)
        plan = trace = None
        steps = _NO_STEPS
        if version.inspection.graph or checked.trace:
            plan, trace = await _plan_and_trace(version, caller, checked.trace, bool(store))
            steps = plan.steps
    except BatchlineError as error:
        # An out-of-date key or signature may be what refused it.
        await serving_context().registry_cache.confirm(incoming.epoch)
        if split and not incoming.ids:
            split.refused(error)
        raise
    origin, record, timeout_ms = LIVE, None, version.timeout_ms
    ids, log = incoming.ids or (request_id(),), version.config.log
    if store and checked.items.blocks and (router := serving_context().router):
        ids = (router.stored_id(ids[0], DRIVERS_POOL if plan else version.config.pool),)
    excluded = log.exclude if log else ()
    identity = Identity(
        ids, checked.items.count, checked.item_ids, checked.client_ids, time.time(), excluded
    )
    if store:
        header = StoredHeader(
            version.model, version.number, checked.item_ids, steps=steps, log_excludes=excluded
        )
        logged = bool(log and is_sampled(ids[0], log.percent))
        origin, record = STORED, store.record(caller.id, ref, header, checked.callback_url, logged)
        timeout_ms = settings.BATCHLINE_REQUEST_TIMEOUT_SECONDS * 1000
    request = DispatchRequest(
        origin,
        version,
        checked.items,
        caller.id,
        checked.timeout_ms or timeout_ms,
        checked.outputs,
        caller.rate,
        incoming.ids,
        incoming.epoch,
        incoming.disconnected,
        record,
        plan,
        trace,
        identity if checked.from_caller else None,
    )
    try:
        await dispatch(request)
    finally:
        if split:
            split.ended(request, sys.exception())
    if store and plan:
        driver().wake()
    if request.results.errors or logger.isEnabledFor(logging.DEBUG):
        _log(request)
    return Answer(request.id, version, checked, request.results, steps, trace)


async def _plan_and_trace(
    version: Version, caller: Caller, traced: bool, stored: bool
) -> tuple[Plan, Trace | None]:
    """Return a pipeline's plan, and an empty trace if the caller asked for one."""
    if traced and (stored or not version.inspection.graph):
        raise BadRequest("only a pipeline has a trace, and only on `predict`", "trace")
    plan = await serving_context().registry_cache.get(current_plan, version.model, version.number)
    if not traced:
        return plan, None
    # A trace shows what each step gives, so the key must be one that could call them all.
    for _, step in plan.walk():
        caller.check_model(step.model)
    return plan, Trace(plan.steps, time.monotonic())


def _log(request: DispatchRequest) -> None:
    """Log the request: at INFO if a valid item failed, and otherwise at DEBUG."""
    for id, results in request.by_caller(request.results):
        level = logging.INFO if len(results.errors) > len(request.items.errors) else logging.DEBUG
        if logger.isEnabledFor(level):
            fields = {
                "request_id": id,
                "version": str(request.version),
                "key": request.key,
                "items": results.count,
                "errors": sorted({error.code for error in results.errors.values()}),
            }
            logger.log(
                level, "request stored" if request.record else "request answered", extra=fields
            )
