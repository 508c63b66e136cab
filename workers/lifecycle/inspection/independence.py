"""Tests whether an item's result is the same in a batch as it is alone."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from batchline.core.config.version_config import STACK, VersionConfig
from batchline.core.data.batchifiers import item_signature
from batchline.core.data.dummy_inputs import LONG, SHORT, dummy_item
from batchline.core.data.items import Block, Row
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, Array, Tensors, datatype_of, object_array
from batchline.core.errors import InvalidOutput, summarize
from batchline.core.versions import InspectionResult
from workers.execution.executor import Executor
from workers.lifecycle.examples import examples_digest
from workers.lifecycle.inspection.odd_values import changed, extreme, missing, only
from workers.lifecycle.inspection.tolerance import beyond_rounding, tolerance_for

# An item, and the outputs that it gave alone.
Tried = tuple[Block, Tensors]

# How many inputs are left missing one at a time, besides all of them at once.
_MAX_SINGLE_GAPS = 16
# A model that hangs on an odd value is given up after this long, plus a multiple of its usual time.
_ODD_SECONDS, _ODD_FACTOR = 5, 20


def untested(inspection: InspectionResult, config: VersionConfig, cause: str) -> InspectionResult:
    """Mark an inspection result so that items run alone until new examples allow a test."""
    return replace(
        inspection,
        runs_alone=f"batching is untested, since {cause}. Add two different examples to test it",
        untested_with=examples_digest(config.examples),
    )


class Trials:
    """Runs items alone and then together, with ordinary values and then with odd ones.

    `if_lost` is told, before each stage, what to conclude if that stage never returns.
    `before_call` is told how many seconds a call may take, or 0 for the version's own limit.
    If the items are `private`, as training rows are, no finding quotes a value or an error.
    """

    def __init__(
        self,
        loaded: Executor,
        device: str,
        if_lost: Callable[[InspectionResult], None],
        before_call: Callable[[float], None],
        private: bool = False,
    ) -> None:
        self._private = private
        # Set if ordinary rows affect each other, so that the first axis may not count items.
        self.rows_interact = False
        self._device = device
        self._if_lost = if_lost
        self._before_call = before_call
        self._inspection = loaded.version.inspection
        self._config = config = loaded.version.config
        # max_items can be raised later, so even a limit of 1 is tried with batches.
        batching = replace(config.batching, max_items=max(config.batching.max_items, 8))
        version = replace(loaded.version, config=replace(config, batching=batching))
        self._executor = Executor(version, loaded.runtime, loaded.translator, device)
        self._generates = getattr(loaded.runtime, "generating", None) is not None
        self._pads = (config.batchifier or STACK).name != STACK.name
        self._tolerance = tolerance_for(config, device)
        self._shared_calls: list[tuple[int, Exception | None]] = []
        self._rejection = ""
        # The outputs that differ between two calls with the same item.
        self._random_outputs: set[str] = set()
        self._slowest = self._patience = 0.0

    def run(self, examples: Sequence[Tried]) -> InspectionResult:
        """Run the trials, and return the inspection result with what they showed."""
        apart = getattr(self._executor.runtime, "keeps_items_apart", False)
        if apart or (self._inspection.runs_alone and examples):
            return self._inspection
        self._if_lost(self._untested("the model exited or hung on a dummy input"))
        tried = list(examples[:3]) or self._first_dummy()
        if self._inspection.runs_alone:
            return self._inspection
        if not tried and self._executor.translator:
            # No image can be made up, but the tensors that it would become can.
            version = self._executor.version
            bare = replace(version, inspection=InspectionResult(item_signature(version.config)))
            self._executor = Executor(bare, self._executor.runtime, None, self._device)
            tried = self._first_dummy()
            self._inspection = replace(self._inspection, takes_dummy_inputs=False)
        if not tried:
            return self._untested(f"dummy inputs were rejected ({self._rejection})")
        self._add_neighbours(tried)
        self._if_lost(replace(self._inspection, runs_alone="it exited or hung on a trial batch"))
        if reason := self._compare(tried):
            return replace(self._inspection, runs_alone=reason)
        if not self._shared_calls or not any(
            _differs_in_values(tried[0][0], item) or self._pads for item, _ in tried[1:]
        ):
            return self._untested("no two different items could share a batch")
        if self._random_outputs:
            names = ", ".join(map(repr, sorted(self._random_outputs)))
            note = f"Not compared in a batch, as it changes with each call: {names}."
            self._inspection = replace(
                self._apart(f"{names} changes with each call, so batching cannot be tested"),
                notes=tuple(dict.fromkeys((*self._inspection.notes, note))),
            )
        if self._generates:
            return self._inspection
        self._if_lost(self._apart("it exited or hung on a missing or an extreme value"))
        self._patience = _ODD_SECONDS + _ODD_FACTOR * self._slowest
        return replace(self._inspection, runs_alone=self._compare_odd(tried[0]))

    def _first_dummy(self) -> list[Tried]:
        signature = self._executor.version.signature
        for length in (SHORT, LONG) if self._is_ragged() else (SHORT,):
            if tried := self._alone(dummy_item(signature, length=length)):
                self._inspection = replace(self._inspection, takes_dummy_inputs=length == SHORT)
                return tried
        return self._alone(dummy_item(signature, binary=True))

    def _add_neighbours(self, tried: list[Tried]) -> None:
        """Add an item with the first one's shape and other values, and a longer one for `pad`."""
        signature = self._executor.version.signature
        first = tried[0][0]
        if not any(_differs_in_values(first, item) for item, _ in tried):
            for candidate in (
                dummy_item(signature, 1, like=first),
                dummy_item(signature, 1, like=first, binary=True),
                changed(signature, first, _shuffled),
            ):
                if candidate and _differs_in_values(first, candidate):
                    tried += self._alone(candidate)
                    if tried[-1][0] is candidate:
                        break
        if self._pads:
            tried += self._alone(changed(signature, first, _longer))

    def _compare(self, tried: list[Tried]) -> str:
        """Say how a batch of ordinary items differs from those items alone; "" if it does not."""
        # In this order, a model that sorts or reverses its rows cannot give them back as they were.
        group = [*tried, tried[0], tried[0]]
        self._shared_calls.clear()
        rows = self._run([item for item, _ in group])
        for count, failure in self._shared_calls:
            if failure:
                self.rows_interact = isinstance(failure, InvalidOutput)
                cause = summarize(failure, 300)
                return f"a batch of {count} fails though each item runs alone{self._quoted(cause)}"
        found = [self._changes(alone, row) for (_, alone), row in zip(group, rows, strict=True)]
        for (item, alone), row, changes in zip(group, rows, found, strict=True):
            if changes:
                # What also differs between runs alone is random or counts calls, and proves
                # nothing, unless the batch moves it much further.
                repeats = [alone, *(self._run([item])[0] for _ in range(4))]
                self._random_outputs |= {n for each in repeats for n in self._changes(alone, each)}
                for name, change in changes.items():
                    if name not in self._random_outputs or _beyond_noise(name, repeats, row):
                        self.rows_interact = True
                        return f"its rows affect each other: in a batch, {change}"
        return ""

    def _compare_odd(self, first: Tried) -> str:
        """Say how a missing or an extreme value makes rows affect each other; "" if none does."""
        usual, alone = first
        signature = self._executor.version.signature
        gaps = [only(spec.name, missing) for spec in signature.inputs]
        gaps = [gap for gap in gaps if changed(signature, usual, gap)][:_MAX_SINGLE_GAPS]
        changes = [
            *(("missing", gap) for gap in [missing, *(gaps if signature.inputs[1:] else ())]),
            ("very high", extreme(1, self._device)),
            ("very low", extreme(-1, self._device)),
        ]
        for kind, change in changes:
            if odd := changed(signature, usual, change):
                # Batches of one size are rounded alike, which matters with such values.
                expected = self._run([odd] * 3)[1]
                rows = self._run([usual, odd, usual])
                for own, row in zip((alone, expected, alone), rows, strict=True):
                    for difference in self._changes(own, row).values():
                        return (
                            f"its rows affect each other when a value is {kind}: "
                            f"in a batch, {difference}"
                        )
        return ""

    def _changes(self, own: Row, row: Row) -> dict[str, str]:
        """Say, by output, how `row` differs from an item's own result. Random ones are left out."""
        if not isinstance(row, dict):
            return (
                {"": f"the result is an error{self._quoted(row)}"} if isinstance(own, dict) else {}
            )
        if not isinstance(own, dict):
            return {"": f"an item gets a result, though alone it fails{self._quoted(own)}"}
        changes = {}
        for name in sorted((own.keys() | row.keys()) - self._random_outputs):
            if found := beyond_rounding(own.get(name), row.get(name), self._tolerance):
                changes[name] = f"{name!r} differs from the item's own{self._quoted(found)}"
        return changes

    def _quoted(self, detail: object) -> str:
        return "" if self._private else f" ({detail!s:.300})"

    def _alone(self, item: Block | None) -> list[Tried]:
        if item is None:
            return []
        (row,) = self._run([item])
        if isinstance(row, dict):
            return [(item, row)]
        self._rejection = str(row)[:300]
        return []

    def _run(self, items: Sequence[Block]) -> list[Row]:
        blocks = [Block([i], item.tensors, item.parameters) for i, item in enumerate(items)]
        return self._executor.run(blocks, self._watch).rows()

    @contextmanager
    def _watch(self, count: int) -> Iterator[None]:
        self._before_call(self._patience)
        started, failure = time.monotonic(), None
        try:
            yield
        except Exception as error:
            failure = error
            raise
        finally:
            self._slowest = max(self._slowest, time.monotonic() - started)
            if count > 1:
                self._shared_calls.append((count, failure))

    def _is_ragged(self) -> bool:
        return any(-1 in spec.shape for spec in self._executor.version.signature.inputs)

    def _untested(self, cause: str) -> InspectionResult:
        if self._inspection.runs_alone:
            return self._inspection
        return untested(self._inspection, self._config, cause)

    def _apart(self, reason: str) -> InspectionResult:
        return replace(self._inspection, keys_apart=self._inspection.keys_apart or reason)


def _beyond_noise(name: str, repeats: Sequence[Row], row: Row) -> bool:
    """Return whether an output of floats lies far outside the range that it has in runs alone."""
    found = [each.get(name) if isinstance(each, dict) else None for each in (*repeats, row)]
    arrays = [array for array in found if array is not None and datatype_of(array) in FLOATS]
    if len(arrays) < len(found) or len({array.shape for array in arrays}) > 1:
        return False
    *alone, shared = np.array(arrays, np.float64)
    return bool(np.abs(shared - alone[0]).max() > 100 * np.ptp(alone, axis=0).max())


def _differs_in_values(first: Block, other: Block) -> bool:
    return first.layout() == other.layout() and any(
        not np.array_equal(array, other.tensors[name]) for name, array in first.tensors.items()
    )


def _shuffled(_: TensorSpec, array: Array) -> Array:
    """Return other values that a strict model is still likely to take."""
    if datatype_of(array) in FLOATS:
        return np.asarray(array.astype(np.float64) * 0.75)
    return np.roll(array, 1)


def _longer(spec: TensorSpec, array: Array) -> Array:
    """Lengthen an input a little, so that grouping by length still puts it in the same batch."""
    if spec.datatype == "STRING" and -1 not in spec.shape:
        return object_array([f"{text} and so" for text in array.flat], array.shape)
    for axis, length in enumerate(array.shape):
        if spec.shape[axis] == -1 and length:
            array = array.take(range(length + 2), axis, mode="wrap")
    return array
