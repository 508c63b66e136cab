"""Drive some items through a plan, on the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from batchline.core.data.items import Block, Items, join_alike
from batchline.core.errors import BatchlineError, RetryLater, TooLarge
from batchline.core.pipelines.flow import Flow
from batchline.core.pipelines.plan import Plan
from batchline.core.versions import Version
from batchline.store.keys import Lane
from batchline.store.queue.messages import Outcome
from batchline.store.queue.submissions import Submission, new_id
from batchline.store.results.stored_requests import OVERDUE
from batchline.store.telemetry.step_counters import count_step_items
from inference.observability.metrics import count_results
from inference.pipelines.trace import Trace
from inference.serving.context import serving_context

Deliver = Callable[[Items], None]

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2


@dataclass(slots=True)
class RunContext:
    """What all the steps of one request share. `deadline` is on the monotonic clock."""

    key: str
    deadline: float
    # In the background lane nobody waits, so a step that is refused is offered again.
    lane: Lane = "live"
    # The first call is charged to the key's rate.
    rate: int | None = None
    # Calls carry it until one has been answered, so that a stale plan runs no step.
    epoch: str | None = None
    trace: Trace | None = None


@dataclass(slots=True, eq=False)
class _StepSubmission(Submission):
    """Hands on each result as it comes, so that no item waits for a slower one."""

    deliver: Deliver = field(kw_only=True)

    @property
    def drains(self) -> bool:
        return self.lane != "live"

    def receive(self, outcome: Outcome) -> None:
        Submission.receive(self, outcome)
        results, self.results = self.results, Items(self.results.count)
        self.deliver(results)


class Run:
    """`deliver` gets each item's one result, as soon as there is one."""

    def __init__(
        self, plan: Plan, run_context: RunContext, deliver: Deliver, prefix: str = ""
    ) -> None:
        self._plan = plan
        self._run_context = run_context
        self._deliver = deliver
        self._prefix = prefix
        self._inbox: list[tuple[str, float, Items]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._woken = asyncio.Event()
        self._name = str(plan.version)
        self._counters = serving_context().counters

    async def run(self, blocks: Sequence[Block]) -> None:
        """Return when every item has its result and the steps off the output's path have ended.

        Raises what a step's queue refused a waiting caller with.
        """
        loop = asyncio.get_running_loop()
        flow = Flow(self._plan, blocks, time.monotonic())
        try:
            while True:
                self._act(flow)
                if not flow.open and not (self._plan.after_answer and self._tasks):
                    return
                timer = None
                if flow.next_window < math.inf:
                    timer = loop.call_later(flow.next_window - time.monotonic(), self._woken.set)
                await self._woken.wait()
                self._woken.clear()
                if timer:
                    timer.cancel()
                self._learn(flow)
        finally:
            for task in self._tasks:
                task.cancel()

    def _learn(self, flow: Flow) -> None:
        inbox, self._inbox = self._inbox, []
        for step, moment, results in inbox:
            flow.advance(moment)
            for block in results.blocks:
                flow.succeed(step, block)
            for index, error in results.errors.items():
                flow.fail(step, [index], error)
        flow.advance(time.monotonic())
        if self._failure and flow.open:
            raise self._failure

    def _act(self, flow: Flow) -> None:
        now, trace = time.monotonic(), self._run_context.trace
        for step, index, error in flow.take_refusals():
            self._record(step, now, now, Items(1, [], {index: error}))
        for step, blocks in flow.take_calls().items():
            if trace:
                trace.began(self._prefix + step, blocks, now)
            task = asyncio.create_task(self._step(step, join_alike(blocks), now))
            self._tasks.add(task)
            task.add_done_callback(self._ended)
        results = flow.take_results()
        if results.blocks or results.errors:
            self._deliver(results)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        self._failure = self._failure or error
        if error or (self._plan.after_answer and not self._tasks):
            self._woken.set()

    def _heard(self, step: str, began: float, results: Items) -> None:
        now = time.monotonic()
        if step not in self._plan.inner:
            self._run_context.epoch = None
        self._record(step, began, now, results)
        self._inbox.append((step, now, results))
        self._woken.set()

    def _record(self, step: str, began: float, now: float, results: Items) -> None:
        counts = self._counters.of
        succeeded = sum(map(len, results.blocks))
        count_step_items(counts(self._name), step, succeeded, len(results.errors), now - began)
        count_results(counts(self._plan.steps[step]), results)
        if self._run_context.trace:
            self._run_context.trace.ended(self._prefix + step, results, now)

    async def _step(self, step: str, blocks: list[Block], began: float) -> None:
        heard = partial(self._heard, step, began)
        if inner := self._plan.inner.get(step):
            await Run(inner, self._run_context, heard, f"{self._prefix}{step}/").run(blocks)
            return
        version = self._plan.versions[step]
        if self._run_context.lane != "live":
            await self._call_patiently(version, blocks, heard)
            return
        try:
            await self._call(version, blocks, heard)
        except (RetryLater, TooLarge) as error:
            if error.code != "rate_limited":
                error.path = f"steps.{self._prefix}{step}"
            raise

    async def _call(self, version: Version, blocks: list[Block], heard: Deliver) -> None:
        run_context = self._run_context
        items = Items(sum(map(len, blocks)), blocks)
        left_ms = math.ceil((run_context.deadline - time.monotonic()) * 1000)
        late = [index for block in blocks for index in block.indexes] if left_ms <= 0 else []
        if not late:
            rate, run_context.rate = run_context.rate, None
            call = _StepSubmission(
                new_id(), version, items, (), left_ms, run_context.key, rate, run_context.lane,
                run_context.epoch, deliver=heard,
            )  # fmt: skip
            await serving_context().run(call)
            late = list(call.open)
        if late:
            heard(Items(items.count, [], dict.fromkeys(late, OVERDUE)))

    async def _call_patiently(self, version: Version, blocks: list[Block], heard: Deliver) -> None:
        """Wait out a full queue or a Redis that is away, until the deadline."""
        done: set[int] = set()

        def note(results: Items) -> None:
            done.update(results.errors, *(block.indexes for block in results.blocks))
            heard(results)

        pause = _FIRST_PAUSE_SECONDS
        while blocks:
            try:
                with suppress(RetryLater):
                    await self._call(version, blocks, note)
            except TooLarge as error:
                await self._call_in_halves(version, blocks, note, error)
            if blocks := without(blocks, done):
                await asyncio.sleep(min(pause, self._run_context.deadline - time.monotonic()))
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    async def _call_in_halves(
        self, version: Version, blocks: list[Block], heard: Deliver, error: BatchlineError
    ) -> None:
        indexes = [index for block in blocks for index in block.indexes]
        if len(indexes) == 1:
            heard(Items(1, [], {indexes[0]: error}))
            return
        for other_half in (indexes[1::2], indexes[::2]):
            await self._call_patiently(version, without(blocks, set(other_half)), heard)


def without(blocks: Sequence[Block], indexes: set[int]) -> list[Block]:
    kept = []
    for block in blocks:
        rows = [row for row, index in enumerate(block.indexes) if index not in indexes]
        if len(rows) == len(block):
            kept.append(block)
        elif rows:
            tensors = {name: array[rows] for name, array in block.tensors.items()}
            kept.append(Block([block.indexes[row] for row in rows], tensors, block.parameters))
    return kept
