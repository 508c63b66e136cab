"""The one way in: resolve the version, check each item, queue those that pass."""

import asyncio
import hashlib
import logging
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import msgspec
from django.conf import settings

from batchline.core.challengers import Challenged
from batchline.core.errors import BatchlineError, RetryLater
from batchline.core.items import Items
from batchline.core.versions import Version
from batchline.store import messages
from batchline.store.producer import StaleEpoch
from batchline.store.requests import REUSED_KEY, Header
from batchline.store.submissions import Record, Submission
from inference import metrics
from inference.access import cached_pair, current_caller, current_version, known_pair
from inference.challengers.draw import Draw, Routing
from inference.hub import Gone, hub
from inference.pipelines import stored, waiting
from inference.pipelines.trace import Trace
from registry.pipelines import current_plan

logger = logging.getLogger(__name__)

# A body of this size takes long enough to check that the event loop should not wait for it.
_THREAD_BYTES = 2 * 2**20


class Call(msgspec.Struct):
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
    call: Call
    results: Items
    # A pipeline's: the version of each step, and the trace if the call asked for one.
    steps: dict[str, str] = {}
    trace: Trace | None = None


class Keep(NamedTuple):
    """Asks for a stored request. Requests with one key and equal content are one request."""

    idempotency_key: str = ""
    content: tuple[bytes, ...] = ()

    def name(self, key: str) -> str:
        return f"{key}:{hashlib.sha256(self.idempotency_key.encode()).hexdigest()[:32]}"

    def digest(self, ref: str) -> str:
        digest = hashlib.sha256(ref.encode())
        for piece in self.content:
            digest.update(hashlib.sha256(piece).digest())
        return digest.hexdigest()


# Pure, since it runs again if the registry changed meanwhile. What it raises refuses the request.
Prepare = Callable[[Version], Call]


async def submit(
    token: str,
    ref: str,
    prepare: Prepare,
    *,
    gone: Gone | None = None,
    keep: Keep | None = None,
    size: int = 0,
    routing: Routing | None = None,
    draw: Draw | None = None,
) -> Answer:
    """Run a request, and return when every item has its result.

    With `keep`, return as soon as it is stored, with only the invalid items' results. If no item
    is valid, nothing is queued. `size` is the body's length. If `gone` returns, or this
    coroutine is cancelled, items that have not started never reach the model. A caller that has
    made its own `draw` gives that version's number in `ref`.
    """
    catalog = hub().catalog
    try:
        return await _attempt(token, ref, prepare, gone, keep, size, routing, draw, catalog.epoch)
    except StaleEpoch as stale:
        catalog.observe(stale.epoch)
    # The caches are now newer than the request, so a further change need not hold it up.
    return await _attempt(token, ref, prepare, gone, keep, size, routing, draw, None)


async def validate(token: str, ref: str, prepare: Prepare, size: int = 0) -> Answer:
    """The same checks with nothing queued. The results' blocks hold the inputs."""
    version = await current_version(token, ref)
    call = await asyncio.to_thread(prepare, version) if size >= _THREAD_BYTES else prepare(version)
    return Answer(_new_id(), version, call, call.items)


async def earlier_id(token: str, ref: str, keep: Keep) -> str | None:
    """The stored request that this one repeats, whatever `ref` has come to name since."""
    if not keep.idempotency_key:
        return None
    caller = await current_caller(token)
    found = await hub().requests.find(keep.name(caller.id))
    if not found:
        return None
    if found[1] != keep.digest(ref):
        raise REUSED_KEY.bare()
    return found[0]


async def _attempt(
    token: str,
    ref: str,
    prepare: Prepare,
    gone: Gone | None,
    keep: Keep | None,
    size: int,
    routing: Routing | None,
    draw: Draw | None,
    epoch: str | None,
) -> Answer:
    here = hub()
    try:
        caller, version = known_pair(token, ref) or await cached_pair(token, ref)
        if type(version) is Challenged:
            draw = Draw(version, routing, keep.idempotency_key if keep else "")
            version = draw.version
        call = (
            prepare(version) if size < _THREAD_BYTES else await asyncio.to_thread(prepare, version)
        )
        plan = None
        if version.findings.graph:
            plan = await here.catalog.get(current_plan, version.model, version.number)
        steps = plan.steps if plan else {}
        trace = waiting.start_trace(plan, caller, bool(keep)) if call.trace else None
        submission = Submission(
            _new_id(),
            version,
            call.items,
            call.outputs,
            call.timeout_ms or _default_timeout_ms(version, keep),
            caller.id,
            caller.rate,
            "background" if keep else "live",
            epoch,
            _record(caller.id, ref, version, call, keep, steps) if keep else None,
            call.requests,
        )
    except BatchlineError:
        await _confirm(epoch)
        raise
    counts = here.counters.of
    try:
        if not submission.open:
            await _confirm(epoch)
        elif keep:
            await (stored.store if plan else here.store)(submission)
        elif plan:
            if not await waiting.answer(plan, submission, gone, trace):
                await _confirm(epoch)
        else:
            await here.run(submission, gone)
    except RetryLater as refusal:
        # The members of a crowd try again alone.
        if call.requests == 1:
            metrics.count_refusal(counts(str(version)), refusal)
        raise
    finally:
        if draw:
            draw.ended(submission, sys.exception())
    metrics.count_results(counts(str(version)), submission.results)
    if submission.results.errors or logger.isEnabledFor(logging.DEBUG):
        here.failures.note(submission.id, str(version), caller.id, submission.results.errors)
        _log(submission)
    return Answer(submission.id, version, call, submission.results, steps, trace)


async def _confirm(epoch: str | None) -> None:
    """Nothing reaches the queue, which would have checked the epoch, so check it here."""
    catalog = hub().catalog
    if epoch is not None and (await catalog.sync() or catalog.epoch != epoch):
        raise StaleEpoch(catalog.epoch)


_ids: list[str] = []
os.register_at_fork(after_in_child=_ids.clear)


def _new_id() -> str:
    """128 random bits. They are drawn many at a time, to save a system call a request."""
    if not _ids:
        _ids.extend(os.urandom(16 * 256).hex(" ", 16).split())
    return _ids.pop()


def _default_timeout_ms(version: Version, keep: Keep | None) -> int:
    seconds: int = settings.BATCHLINE_REQUEST_TIMEOUT_SECONDS if keep else 0
    return seconds * 1000 or version.config.batching.timeout_ms


def _record(
    key: str, ref: str, version: Version, call: Call, keep: Keep, steps: dict[str, str]
) -> Record:
    header = messages.encode(Header(version.model, version.number, call.item_ids, steps=steps))
    keep_ms = settings.BATCHLINE_RESULT_TTL_SECONDS * 1000
    name, digest = (keep.name(key), keep.digest(ref)) if keep.idempotency_key else ("", "")
    return Record(header, keep_ms, name, digest, call.callback_url)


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
