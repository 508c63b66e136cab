"""Runs items through a pipeline's steps, on the event loop.

`Flow` decides which items each step gets next. This file gives it the clock and the steps' results.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from batchline.core.data.items import Block, Items, join_alike
from batchline.core.pipelines.flow import Flow
from batchline.core.pipelines.plan import Plan
from batchline.store.telemetry.counters import Counters
from batchline.store.telemetry.step_counters import count_step_items
from inference.pipelines.trace import Trace

# Takes the results of some items, as soon as they exist.
Deliver = Callable[[Items], None]


class StepRunner(Protocol):
    """Runs a step's items on the step's version. `inference.serving.dispatch` provides it."""

    # What precedes a step's name in its path: `outer/` in an inner pipeline, and otherwise nothing.
    prefix: str

    async def run(self, step: str, items: Items, deliver: Deliver) -> None:
        """Run the items, and give `deliver` each one's result."""

    def reject(self, step: str, results: Items) -> None:
        """Record the errors of items that were not fit to be sent to the step."""


class PipelineRun:
    """Takes one request's items through a plan, and gives `deliver` each item's one result."""

    def __init__(
        self,
        plan: Plan,
        steps: StepRunner,
        deliver: Deliver,
        counters: Counters,
        trace: Trace | None,
    ) -> None:
        self._plan = plan
        self._steps = steps
        self._deliver = deliver
        self._counters = counters
        self._trace = trace
        # Results that the flow has not seen yet, each with its step and its time of arrival.
        self._inbox: list[tuple[str, float, Items]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._woken = asyncio.Event()
        self._name = str(plan.version)

    async def run(self, blocks: Sequence[Block]) -> None:
        """Run the blocks, and return when every item has its result and every step has ended.

        In the live lane, raise the refusal of a step's queue. A step whose result can no longer
        matter is cancelled.
        """
        loop = asyncio.get_running_loop()
        flow = Flow(self._plan, blocks, time.monotonic())
        try:
            while True:
                self._start_steps(flow)
                if not flow.open and not (self._plan.after_answer and self._tasks):
                    return
                timer = None
                if flow.next_window < math.inf:
                    timer = loop.call_later(flow.next_window - time.monotonic(), self._woken.set)
                await self._woken.wait()
                self._woken.clear()
                if timer:
                    timer.cancel()
                self._take_results(flow)
        finally:
            for task in self._tasks:
                task.cancel()

    def _take_results(self, flow: Flow) -> None:
        """Tell the flow of the results that have arrived, and raise if a step was refused."""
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

    def _start_steps(self, flow: Flow) -> None:
        """Start a task for each step that has items ready, and deliver the finished items."""
        now = time.monotonic()
        for step, index, error in flow.take_refusals():
            rejected = Items(1, [], {index: error})
            self._record(step, now, now, rejected)
            self._steps.reject(step, rejected)
        for step, blocks in flow.take_calls().items():
            if self._trace:
                self._trace.began(self._steps.prefix + step, blocks, now)
            items = Items(sum(map(len, blocks)), join_alike(blocks))
            receive = partial(self._receive, step, now)
            task = asyncio.create_task(self._steps.run(step, items, receive))
            self._tasks.add(task)
            task.add_done_callback(self._step_ended)
        results = flow.take_results()
        if results.blocks or results.errors:
            self._deliver(results)

    def _step_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        self._failure = self._failure or error
        if error or (self._plan.after_answer and not self._tasks):
            self._woken.set()

    def _receive(self, step: str, began: float, results: Items) -> None:
        now = time.monotonic()
        self._record(step, began, now, results)
        self._inbox.append((step, now, results))
        self._woken.set()

    def _record(self, step: str, began: float, now: float, results: Items) -> None:
        """Add a step's results to the pipeline's figures for that step, and to the trace."""
        counts, succeeded = self._counters.of(self._name), sum(map(len, results.blocks))
        count_step_items(counts, step, succeeded, len(results.errors), now - began)
        if self._trace:
            self._trace.ended(self._steps.prefix + step, results, now)
