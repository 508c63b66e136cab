"""Puts items into a version's queue and collects their results. Nothing else queues items.

Live calls, stored requests, jobs, pipeline steps, shadows and the gate all call `dispatch`. A live
call to a model is one `Submission`, and needs only that function and `_on_finished`. The rest of
this file serves pipelines and the work that nobody waits for.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from batchline.core.data.items import Block, Items, without
from batchline.core.errors import BatchlineError, Overloaded, RateLimited, RetryLater, TooLarge
from batchline.core.pipelines.plan import Plan
from batchline.core.request_ids import new_id
from batchline.store.queue.pipeline_consumer import DRIVERS_POOL
from batchline.store.queue.submissions import Submission
from batchline.store.results.stored_requests import OVERDUE
from batchline.store.telemetry.percentiles import LATENCY
from inference.observability.metrics import count_refusal, count_results
from inference.pipelines.run import Deliver, PipelineRun
from inference.quality.log.requests import log_request
from inference.serving.context import ServingContext, serving_context
from inference.serving.dispatch_request import LIVE, DispatchRequest

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1

# The event loop holds tasks only weakly, and a pipeline's run may outlive its request.
_live_runs: set[asyncio.Task[None]] = set()


async def dispatch(request: DispatchRequest) -> None:
    """Run the request's items, and return when each has a result in `request.results`.

    A stored request returns as soon as Redis has it. A queue's refusal (`RetryLater`, `TooLarge`)
    is raised unless the request `retries`, and `StaleEpoch` is raised if the registry has changed
    since `request.epoch`. If this is cancelled, items that have not started never run.
    """
    context = serving_context()
    if request.root or not request.origin.has_caller:
        started = time.monotonic()
        try:
            await _send_internal(request)
        finally:
            # A step's task is cancelled once it has given its results.
            log_request(request)
            if request.origin is LIVE and request.items.blocks and not request.open:
                _count_latency(context, request, started)
    else:
        id = request.identity.request_ids[0] if request.identity and not request.ids else new_id()
        try:
            submission = _submission(id, request, request.items, request.timeout_ms)
        except BatchlineError:
            await context.registry_cache.confirm(request.epoch)
            raise
        request.id, request.results = submission.id, submission.results
        try:
            if not submission.open:
                pass  # Every item is invalid.
            elif request.record:
                if not await _store(request, submission):
                    return
            elif request.plan:
                await _run_live_pipeline(request, submission)
                _count_latency(context, request, request.started)
            else:
                await context.run(submission, request.disconnected)
                _count_latency(context, request, request.started)
                request.epoch = None
        except RetryLater as refusal:
            # Coalesced requests that met a limit are tried again one by one, and counted then.
            if not (request.ids and isinstance(refusal, Overloaded | RateLimited)):
                for _ in request.ids or [request.id]:
                    count_refusal(context.counters.of(str(request.version)), refusal)
            raise
        except asyncio.CancelledError:
            if not request.record:
                log_request(request, hung_up=True)
            raise
        if request.epoch is not None:
            await context.registry_cache.confirm(request.epoch)
        log_request(request)
    if not request.deliver:
        _on_finished(context, request, request.results)


def _count_latency(context: ServingContext, request: DispatchRequest, started: float) -> None:
    counts = context.counters.of(str(request.version))
    LATENCY.observe(counts, time.monotonic() - started, len(request.ids) or 1)


def _on_finished(context: ServingContext, request: DispatchRequest, results: Items) -> None:
    """Count finished items and log the failed ones. Each result passes through here once.

    A step's results are counted under the step's version. They are not logged, since the
    pipeline's own error for the item names the step and the cause.
    """
    if not (request.origin.counts_steps if request.root else request.origin.recorded):
        return
    version = str(request.version)
    count_results(context.counters.of(version), results)
    if results.errors and not request.root:
        for id, own in request.by_caller(results):
            errors = {request.first_index + index: error for index, error in own.errors.items()}
            # A job's key ends in its owner's.
            context.failures.note(id, version, request.key.partition("/")[0], errors)


def _submission(id: str, request: DispatchRequest, items: Items, timeout_ms: int) -> Submission:
    """Pack items for the version's queue. Raise `TooLarge` if even an empty queue is too small."""
    root = request.root or request
    return (_StepSubmission if request.root else Submission)(
        id,
        request.version,
        items,
        request.outputs,
        timeout_ms,
        request.key,
        root.rate,
        request.origin.lane,
        root.epoch,
        request.record,
        request.ids,
    )


async def _store(request: DispatchRequest, submission: Submission) -> bool:
    """Queue a stored request. Return False if it repeats an earlier one, whose id it takes."""
    if request.plan:
        # No worker claims it: a web process does, in `inference.pipelines.stored`.
        config = replace(request.version.config, pool=DRIVERS_POOL)
        submission.version = replace(request.version, config=config)
    await serving_context().store(submission)
    is_new = submission.id == request.id
    request.id, request.epoch = submission.id, None
    return is_new


async def _run_live_pipeline(request: DispatchRequest, submission: Submission) -> None:
    """Run a pipeline for a waiting caller, and return as soon as every item has its result.

    The run has a task of its own, since steps that the output does not need go on after the reply.
    `submission` is never queued: it applies the pipeline's size limits, and is what is awaited.
    """
    request.open = submission.open
    watcher = serving_context().watcher

    def deliver(results: Items) -> None:
        if not submission.done.done():
            _merge(request, results)
        # A trace shows every step, so its reply waits for the whole run.
        if not request.open and not request.trace:
            submission.finish()

    async def run() -> None:
        try:
            await _pipeline_run(request, deliver).run(request.items.blocks)
        except Exception as error:
            submission.finish(error)
        submission.finish()

    task = asyncio.create_task(run())
    _live_runs.add(task)
    task.add_done_callback(_live_runs.discard)
    if request.disconnected:
        # Only a hang-up is watched for. The steps keep the deadline, so its error names the step.
        submission.deadline = math.inf
        watcher.add(submission, request.disconnected)
    try:
        await submission.done
    finally:
        watcher.remove(submission)
        if request.open or request.trace:
            task.cancel()


async def _send_internal(request: DispatchRequest) -> None:
    """Run the items of a job, a step, a shadow or a gate, which may take several submissions."""
    items = request.items
    request.id = new_id()
    request.results = Items(items.count, [], dict(items.errors))
    request.open = _indexes(items.blocks)
    if request.retries:
        await _send_with_retries(request, items.blocks)
    elif items.blocks:
        await _send_once(request, items.blocks)


async def _send_with_retries(request: DispatchRequest, blocks: Sequence[Block]) -> None:
    """Send blocks until each item has a result.

    It backs off while the queue is full or Redis is away, and then sends only the items that are
    still open. What is too large goes in two halves, and a single item that is too large fails.
    """
    pause = _FIRST_PAUSE_SECONDS
    while blocks := _still_open(request, blocks):
        try:
            if request.renew:
                await request.renew(request)
                request.started = time.monotonic()
            return await _send_once(request, blocks)
        except RetryLater:
            await asyncio.sleep(pause if request.renew else min(pause, request.seconds_left))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
        except TooLarge as error:
            indexes = sorted(_indexes(blocks) & request.open)
            if len(indexes) == 1:
                return _merge(request, Items(1, [], {indexes[0]: error.bare()}))
            for other_half in (indexes[1::2], indexes[::2]):
                await _send_with_retries(request, without(blocks, set(other_half)))


async def _send_once(request: DispatchRequest, blocks: Sequence[Block]) -> None:
    """Send blocks through the pipeline or the queue. Results that came before an error are kept."""
    if request.plan:
        return await _pipeline_run(request, partial(_merge, request)).run(blocks)
    count, left_ms = sum(map(len, blocks)), math.ceil(request.seconds_left * 1000)
    if left_ms <= 0:
        return _merge(request, Items(count, [], dict.fromkeys(_indexes(blocks), OVERDUE)))
    submission = _submission(new_id(), request, Items(count, list(blocks)), left_ms)
    if request.root and isinstance(submission, _StepSubmission):
        submission.request = request
        # Only a pipeline's first step is charged to the key's rate.
        request.root.rate = None
    try:
        await serving_context().run(submission)
    finally:
        _merge(request, submission.results)


def _merge(request: DispatchRequest, results: Items) -> None:
    """Close the items that have these results, and keep the results or deliver them."""
    if not (results.blocks or results.errors):
        return
    request.open.difference_update(results.errors, *(block.indexes for block in results.blocks))
    if request.root and not request.plan:
        # A step has ended, so the pipeline goes on with this plan whatever changes.
        request.root.epoch = None
    if request.deliver:
        _on_finished(serving_context(), request, results)
        request.deliver(results)
        if not (request.root and request.version.config.log):
            return
    for block in results.blocks:
        names = request.outputs or block.tensors
        tensors = {name: block.tensors[name] for name in names if name in block.tensors}
        request.results.blocks.append(Block(block.indexes, tensors))
    request.results.errors.update(results.errors)


def _indexes(blocks: Sequence[Block]) -> set[int]:
    return {index for block in blocks for index in block.indexes}


def _still_open(request: DispatchRequest, blocks: Sequence[Block]) -> Sequence[Block]:
    closed = _indexes(blocks) - request.open
    return without(blocks, closed) if closed else blocks


def _pipeline_run(request: DispatchRequest, deliver: Deliver) -> PipelineRun:
    assert request.plan
    steps = _StepDispatcher(request, request.plan)
    return PipelineRun(request.plan, steps, deliver, serving_context().counters, steps.root.trace)


class _StepDispatcher:
    """Sends the steps of one pipeline's run back through `dispatch`, each as a request."""

    def __init__(self, pipeline: DispatchRequest, plan: Plan) -> None:
        self.root = pipeline.root or pipeline
        self.prefix = f"{pipeline.step}/" if pipeline.step else ""
        self._excluded = pipeline.private_inputs
        self._plan = plan

    async def run(self, step: str, items: Items, deliver: Deliver) -> None:
        request = self._request(step, items, deliver)
        try:
            await dispatch(request)
        except (RetryLater, TooLarge) as error:
            if not request.plan and error.code != "rate_limited":
                error.path = f"steps.{request.step}"
            raise

    def reject(self, step: str, results: Items) -> None:
        _on_finished(serving_context(), self._request(step, results, None), results)

    def _request(self, step: str, items: Items, deliver: Deliver | None) -> DispatchRequest:
        root = self.root
        return DispatchRequest(
            root.origin,
            self._plan.versions[step],
            items,
            root.key,
            root.timeout_ms,
            plan=self._plan.inner.get(step),
            root=root,
            step=self.prefix + step,
            excluded=self._excluded,
            deliver=deliver,
            # Outside the live lane nobody waits, and earlier steps' work should not be lost.
            retries=root.origin.lane != "live",
            started=root.started,
        )


@dataclass(slots=True, eq=False)
class _StepSubmission(Submission):
    """A submission that hands on each result as it arrives, so no item waits for a slower one."""

    request: DispatchRequest = field(init=False)

    @property
    def ignores_memory_limit(self) -> bool:
        return self.lane != "live"

    def receive(self, block: Block, error: BatchlineError | None) -> None:
        Submission.receive(self, block, error)
        results, self.results = self.results, Items(self.results.count)
        _merge(self.request, results)
