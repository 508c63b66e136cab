"""The items of one request on their way through a plan. It calls nothing and has no clock."""

import heapq
import math
from collections import deque
from collections.abc import Sequence

from batchline.core.data.checks import check_columns, with_nulls
from batchline.core.data.items import Block, Items
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BatchlineError, InvalidInput, NoOutput, error_from_code
from batchline.core.pipelines.graph import REQUEST, Source
from batchline.core.pipelines.joins import Meeting, gather
from batchline.core.pipelines.plan import OUTPUT, Plan


class Flow:
    """Tell it what the steps gave and what time it is; take from it what to call and to answer.

    Every item gets exactly one result: its answer or its first failure, whichever is first. A
    failed item starts no further step. Times are in seconds.
    """

    def __init__(self, plan: Plan, blocks: Sequence[Block], now: float) -> None:
        self._plan = plan
        self._now = now
        self._parameters = {index: b.parameters for b in blocks for index in b.indexes}
        self.open = set(self._parameters)
        self._failed: set[int] = set()
        self._meetings: dict[tuple[str, int], dict[int, Meeting]] = {}
        self._windows: list[tuple[float, str, int, list[int]]] = []
        # A source, some items, and their tensors there or else why they have none.
        self._news: deque[tuple[Source, list[int], Block | str]] = deque()
        self._calls: dict[str, list[Block]] = {}
        self._refused: list[tuple[str, int, BatchlineError]] = []
        self._results = Items(len(self.open))
        for block in blocks:
            self._refuse_false_flags(block)
            self._news.append((REQUEST, block.indexes, block))
        self._spread()

    @property
    def next_window(self) -> float:
        """When `advance` must be called even if no step has answered."""
        return self._windows[0][0] if self._windows else math.inf

    def advance(self, now: float) -> None:
        """Close the windows that have run out. What is told next happened at `now`."""
        self._now = now
        while self._windows and self._windows[0][0] <= now:
            _, name, number, indexes = heapq.heappop(self._windows)
            gate, meetings = self._plan.gates[name][number], self._meetings[name, number]
            waiting = [index for index in indexes if meetings[index].passes is None]
            for index in waiting:
                meetings[index].decide(gate, window_closed=True)
            where = f"step {name}" if name else "the output"
            why = f"the joinWindowMs of {where}, {gate.window_ms}, ran out before all had arrived"
            self._conclude(name, number, waiting, why)
            self._spread()

    def succeed(self, step: str, block: Block) -> None:
        self._news.append((Source(step, "outputs"), block.indexes, block))
        self._spread()

    def fail(self, step: str, indexes: Sequence[int], error: BatchlineError) -> None:
        message = f"step {step} ({self._plan.versions[step]}): {error.message}"
        if error.path and step not in self._plan.inner:
            message = f"step {step} ({self._plan.versions[step]}): {error}"
        self._failed.update(indexes)
        self._end(indexes, error_from_code(error.code, message, f"steps.{step}"))

    def take_calls(self) -> dict[str, list[Block]]:
        """By step, the items that are due to run there, checked against its signature."""
        calls, self._calls = self._calls, {}
        return calls

    def take_refusals(self) -> list[tuple[str, int, BatchlineError]]:
        """The step, item and error of each failure to fit a step's signature."""
        refused, self._refused = self._refused, []
        return refused

    def take_results(self) -> Items:
        results, self._results = self._results, Items(self._results.count)
        return results

    def _refuse_false_flags(self, block: Block) -> None:
        """A trigger fires by being present, which is not what a caller means by `false`."""
        for spec in self._plan.flags:
            if (values := block.tensors.get(spec.name)) is not None:
                refused = [i for i, v in zip(block.indexes, values, strict=True) if not v.any()]
                message = "it triggers a step by being present, so leave it out instead of false"
                self._failed.update(refused)
                self._end(refused, InvalidInput(message, spec.name))

    def _spread(self) -> None:
        while self._news:
            source, indexes, block = self._news.popleft()
            for name, number, feed in self._plan.readers.get(source, ()):
                gate = self._plan.gates[name][number]
                meetings = self._meetings.setdefault((name, number), {})
                came, why = None, block
                if isinstance(block, Block) and not feed.names.keys().isdisjoint(block.tensors):
                    came, why = block, ""
                elif not isinstance(why, str):
                    why = f"{source} had no {' or '.join(feed.names)}"
                decided: list[int] = []
                opened: list[int] = []
                for row, index in enumerate(indexes):
                    meeting = meetings.get(index) or meetings.setdefault(index, Meeting())
                    if meeting.passes is not None:
                        continue
                    if came is None:
                        meeting.missing += 1
                    else:
                        meeting.arrived.append((feed, came, row))
                    meeting.decide(gate)
                    if meeting.passes is not None:
                        decided.append(index)
                    elif came is not None and len(meeting.arrived) == 1:
                        opened.append(index)
                if opened and gate.window_ms:
                    closing = self._now + gate.window_ms / 1000
                    heapq.heappush(self._windows, (closing, name, number, opened))
                self._conclude(name, number, decided, why)

    def _conclude(self, name: str, number: int, decided: Sequence[int], why: str) -> None:
        """Start or skip a step for the items that one of its gates has just decided on."""
        mine = self._meetings[name, number]
        other = self._meetings.get((name, 1 - number), {})
        alone = len(self._plan.gates[name]) == 1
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
            self._news += [(Source(name, side), skipped, why) for side in ("inputs", "outputs")]
        if started:
            inputs = self._meetings[name, 0]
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
            self._news.append((Source(step, "inputs"), part.indexes, part))

    def _inputs(self, step: str, block: Block) -> Tensors:
        """The block's tensors, with a null for each that the caller sent as missing."""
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
