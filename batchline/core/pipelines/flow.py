"""Moves the items of one request through a pipeline's plan. It calls nothing and has no clock."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

from batchline.core.data.checks import check_columns, with_nulls
from batchline.core.data.items import Block, Items
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BatchlineError, InvalidInput, NoOutput, error_from_code
from batchline.core.pipelines.graph import REQUEST, Source
from batchline.core.pipelines.joins import JoinState, gather
from batchline.core.pipelines.plan import OUTPUT, Plan


class Flow:
    """A state machine that tracks each item of one request through a pipeline.

    The caller reports the time and the steps' results with `advance`, `succeed` and `fail`. It
    takes the next work with `take_calls`, and finished items with `take_results`.

    Every item gets exactly one result: its answer or its first failure, whichever is first. A
    failed item starts no further step. Times are in seconds.
    """

    def __init__(self, plan: Plan, blocks: Sequence[Block], now: float) -> None:
        self._plan = plan
        self._now = now
        self._parameters = {index: b.parameters for b in blocks for index in b.indexes}
        self.open = set(self._parameters)
        self._failed: set[int] = set()
        self._states: dict[tuple[str, int], dict[int, JoinState]] = {}
        self._windows: list[tuple[float, str, int, list[int]]] = []
        # Each holds a source, some items, and either their tensors there or why they have none.
        self._events: deque[tuple[Source, list[int], Block | str]] = deque()
        self._calls: dict[str, list[Block]] = {}
        self._refused: list[tuple[str, int, BatchlineError]] = []
        self._results = Items(len(self.open))
        for block in blocks:
            self._refuse_false_flags(block)
            self._events.append((REQUEST, block.indexes, block))
        self._propagate()

    @property
    def next_window(self) -> float:
        """Return when `advance` must next be called, even if no step has answered."""
        return self._windows[0][0] if self._windows else math.inf

    def advance(self, now: float) -> None:
        """Set the time, and close the join windows that have run out."""
        self._now = now
        while self._windows and self._windows[0][0] <= now:
            _, name, number, indexes = heapq.heappop(self._windows)
            join, states = self._plan.joins[name][number], self._states[name, number]
            waiting = [index for index in indexes if states[index].passes is None]
            for index in waiting:
                states[index].decide(join, window_closed=True)
            where = f"step {name}" if name else "the output"
            why = f"the joinWindowMs of {where}, {join.window_ms}, ran out before all had arrived"
            self._conclude(name, number, waiting, why)
            self._propagate()

    def succeed(self, step: str, block: Block) -> None:
        """Record a step's outputs for some items, and pass them on."""
        self._events.append((Source(step, "outputs"), block.indexes, block))
        self._propagate()

    def fail(self, step: str, indexes: Sequence[int], error: BatchlineError) -> None:
        """Fail some items with a step's error, which is reworded to name the step."""
        message = f"step {step} ({self._plan.versions[step]}): {error.message}"
        if error.path and step not in self._plan.inner:
            message = f"step {step} ({self._plan.versions[step]}): {error}"
        self._failed.update(indexes)
        self._end(indexes, error_from_code(error.code, message, f"steps.{step}"))

    def take_calls(self) -> dict[str, list[Block]]:
        """Return, by step, the checked items that are due to run, and forget them."""
        calls, self._calls = self._calls, {}
        return calls

    def take_refusals(self) -> list[tuple[str, int, BatchlineError]]:
        """Return the step, item and error of each new failure to fit a step's signature."""
        refused, self._refused = self._refused, []
        return refused

    def take_results(self) -> Items:
        """Return the results of the items that have finished since the last call."""
        results, self._results = self._results, Items(self._results.count)
        return results

    def _refuse_false_flags(self, block: Block) -> None:
        """Fail items that send `false` for a trigger, since any value would fire it."""
        for spec in self._plan.flags:
            if (values := block.tensors.get(spec.name)) is not None:
                refused = [i for i, v in zip(block.indexes, values, strict=True) if not v.any()]
                message = "it triggers a step by being present, so leave it out instead of false"
                self._failed.update(refused)
                self._end(refused, InvalidInput(message, spec.name))

    def _propagate(self) -> None:
        """Pass each pending event to the joins that wait for its source."""
        while self._events:
            source, indexes, block = self._events.popleft()
            for name, number, feed in self._plan.readers.get(source, ()):
                join = self._plan.joins[name][number]
                states = self._states.setdefault((name, number), {})
                came, why = None, block
                if isinstance(block, Block) and not feed.names.keys().isdisjoint(block.tensors):
                    came, why = block, ""
                elif not isinstance(why, str):
                    why = f"{source} had no {' or '.join(feed.names)}"
                decided: list[int] = []
                opened: list[int] = []
                for row, index in enumerate(indexes):
                    state = states.get(index) or states.setdefault(index, JoinState())
                    if state.passes is not None:
                        continue
                    if came is None:
                        state.missing += 1
                    else:
                        state.arrived.append((feed, came, row))
                    state.decide(join)
                    if state.passes is not None:
                        decided.append(index)
                    elif came is not None and len(state.arrived) == 1:
                        opened.append(index)
                if opened and join.window_ms:
                    closing = self._now + join.window_ms / 1000
                    heapq.heappush(self._windows, (closing, name, number, opened))
                self._conclude(name, number, decided, why)

    def _conclude(self, name: str, number: int, decided: Sequence[int], why: str) -> None:
        """Start or skip a step for the items that one of its joins has just decided on."""
        mine = self._states[name, number]
        other = self._states.get((name, 1 - number), {})
        alone = len(self._plan.joins[name]) == 1
        wanted_later = name in self._plan.after_answer
        started, skipped = [], []
        for index in decided:
            if index not in self.open and (not wanted_later or index in self._failed):
                continue
            other_passes = alone or (other[index].passes if index in other else None)
            if mine[index].passes and other_passes:
                started.append(index)
            elif not mine[index].passes and other_passes is not False:
                skipped.append(index)
        if skipped and name == OUTPUT:
            self._end(skipped, NoOutput(f"no branch answered this item: {why}"))
        elif skipped:
            self._events += [(Source(name, side), skipped, why) for side in ("inputs", "outputs")]
        if started:
            inputs = self._states[name, 0]
            for block in gather([(index, inputs[index]) for index in started], self._parameters):
                if name == OUTPUT:
                    self._answer(block)
                else:
                    self._start(name, block)
            for index in started:
                # Tensors are held no longer than some step needs them.
                inputs[index].arrived = []

    def _start(self, step: str, block: Block) -> None:
        signature = self._plan.versions[step].signature
        parameters = block.parameters
        if parameters and not signature.any_parameters:
            known = {spec.name for spec in signature.parameters}
            parameters = {name: value for name, value in parameters.items() if name in known}
        checked = check_columns(signature, self._inputs(step, block), len(block), parameters)
        for row, error in checked.errors.items():
            self._refused.append((step, block.indexes[row], error))
            self.fail(step, [block.indexes[row]], error)
        for part in checked.blocks:
            part.indexes = [block.indexes[row] for row in part.indexes]
            self._calls.setdefault(step, []).append(part)
            self._events.append((Source(step, "inputs"), part.indexes, part))

    def _inputs(self, step: str, block: Block) -> Tensors:
        """Return the block's tensors, with a null for each that the caller sent as missing."""
        if not (nullable := self._plan.null_inputs[step]).inputs:
            return block.tensors
        return with_nulls(nullable, block).tensors

    def _answer(self, block: Block) -> None:
        names = [spec.name for spec in self._plan.version.signature.outputs]
        tensors = {name: block.tensors[name] for name in names if name in block.tensors}
        self.open.difference_update(block.indexes)
        self._results.blocks.append(Block(block.indexes, tensors))

    def _end(self, indexes: Sequence[int], error: BatchlineError) -> None:
        for index in indexes:
            if index in self.open:
                self.open.remove(index)
                self._results.errors[index] = error
