"""Find out whether an item's result is the same beside other items as alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from batchline.core.batchifiers import item_signature
from batchline.core.checks import check_rows
from batchline.core.config import STACK
from batchline.core.errors import encodable
from batchline.core.items import Block, Row
from batchline.core.tensors import FLOATS, Array, Tensors, datatype_of, object_array
from batchline.core.versions import Findings
from workers.execute import Executor
from workers.inspection.tolerance import beyond_rounding, tolerance_for
from workers.seeds import LONG, SHORT, seeded_item

# An item, and the outputs that it gave alone.
Tried = tuple[Block, Tensors]

_UNTESTED = "Batching is untested, since {}. Register it with two examples to test it."


class Trials:
    """Usually three calls: two items alone, then both together.

    `if_lost` is told, before each stage, what to conclude if that stage never returns.
    """

    def __init__(
        self,
        loaded: Executor,
        device: str,
        if_lost: Callable[[Findings], None],
        before_call: Callable[[], None],
    ) -> None:
        self._device = device
        self._if_lost = if_lost
        self._before_call = before_call
        self._findings = loaded.version.findings
        config = loaded.version.config
        # max_items can be raised later, so even a limit of 1 is tried with two.
        batching = replace(config.batching, max_items=max(config.batching.max_items, 2))
        version = replace(loaded.version, config=replace(config, batching=batching))
        self._executor = Executor(version, loaded.runtime, loaded.translator, device)
        self._pads = (config.batchifier or STACK).name != STACK.name
        self._tolerance = tolerance_for(config, device)
        self._shared_calls: list[tuple[int, str]] = []
        self._rejection = ""

    def run(self, examples: Sequence[Tried]) -> Findings:
        if self._findings.runs_alone and examples:
            return self._findings
        self._if_lost(self._noting(_UNTESTED.format("the model exited or hung on a seeded input")))
        tried = list(examples[:3]) or self._first_seed()
        if self._findings.runs_alone:
            return self._findings
        if not tried and self._executor.translator:
            # No image can be made up, but the tensors that it would become can.
            version = self._executor.version
            bare = replace(version, findings=Findings(item_signature(version.config)))
            self._executor = Executor(bare, self._executor.runtime, None, self._device)
            tried = self._first_seed()
            self._findings = replace(self._findings, takes_seeds=False)
        if not tried:
            return self._noting(
                _UNTESTED.format(f"seeded inputs were rejected ({self._rejection})")
            )
        self._add_neighbours(tried)
        self._if_lost(replace(self._findings, runs_alone="it exited or hung on a trial batch"))
        return self._compare(tried)

    def _first_seed(self) -> list[Tried]:
        signature = self._executor.version.signature
        for length in (SHORT, LONG) if self._is_ragged() else (SHORT,):
            if tried := self._alone(seeded_item(signature, length=length)):
                self._findings = replace(self._findings, takes_seeds=length == SHORT)
                return tried
        return self._alone(seeded_item(signature, binary=True))

    def _add_neighbours(self, tried: list[Tried]) -> None:
        """One of the first item's shape with other values, and a longer one for `pad`."""
        signature = self._executor.version.signature
        first = tried[0][0]
        if not any(_differs_in_values(first, item) for item, _ in tried):
            for candidate in (
                seeded_item(signature, 1, like=first),
                seeded_item(signature, 1, like=first, binary=True),
                self._changed(first, _shuffled),
            ):
                if candidate and _differs_in_values(first, candidate):
                    tried += self._alone(candidate)
                    if tried[-1][0] is candidate:
                        break
        if self._pads:
            open_axes = {spec.name: spec.shape for spec in signature.inputs}
            tried += self._alone(self._changed(first, lambda n, a: _longer(a, open_axes[n])))

    def _compare(self, tried: list[Tried]) -> Findings:
        # In this order, a model that sorts or reverses its rows cannot give them back as they were.
        group = [*tried, tried[0], tried[0]]
        self._shared_calls.clear()
        rows = self._run([item for item, _ in group])
        shared = list(self._shared_calls)
        for count, failure in shared:
            if failure:
                reason = f"a batch of {count} fails though each item runs alone ({failure})"
                return replace(self._findings, runs_alone=reason)
        suspects = [
            (item, alone, changes)
            for (item, alone), row in zip(group, rows, strict=True)
            if (changes := self._changes(alone, row))
        ]
        # What differs between two runs alone is random or counts calls, and proves nothing.
        unsteady: set[str] = set()
        for item, alone, changes in suspects:
            if changes.keys() - unsteady:
                unsteady |= self._changes(alone, self._run([item])[0]).keys()
            for name in sorted(changes.keys() - unsteady):
                reason = f"its rows affect each other: in a batch, {name} {changes[name]}"
                return replace(self._findings, runs_alone=reason)
        if unsteady:
            names = ", ".join(sorted(unsteady))
            return self._noting(f"Not compared in a batch, as it changes with each call: {names}.")
        if not shared or not any(
            _differs_in_values(tried[0][0], item) or self._pads for item, _ in tried[1:]
        ):
            return self._noting(_UNTESTED.format("no two different items could share a batch"))
        return self._findings

    def _changes(self, alone: Tensors, row: Row) -> dict[str, str]:
        if not isinstance(row, dict):
            return {"the result": f"is an error ({row})"}
        changes = {}
        for name in alone.keys() | row.keys():
            if found := beyond_rounding(alone.get(name), row.get(name), self._tolerance):
                changes[repr(name)] = f"differs from the item's own ({found})"
        return changes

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
        self._before_call()
        failure = ""
        try:
            yield
        except Exception as error:
            failure = encodable(f"{type(error).__name__}: {error}"[:300])
            raise
        finally:
            if count > 1:
                self._shared_calls.append((count, failure))

    def _changed(self, item: Block, change: Callable[[str, Array], Array]) -> Block | None:
        row = {name: change(name, array) for name, array in item.row(0).items()}
        blocks = check_rows(self._executor.version.signature, [row], [item.parameters]).blocks
        return blocks[0] if blocks else None

    def _is_ragged(self) -> bool:
        return any(-1 in spec.shape for spec in self._executor.version.signature.inputs)

    def _noting(self, note: str) -> Findings:
        return replace(self._findings, notes=(*self._findings.notes, note))


def _differs_in_values(first: Block, other: Block) -> bool:
    return first.layout() == other.layout() and any(
        not np.array_equal(array, other.tensors[name]) for name, array in first.tensors.items()
    )


def _shuffled(_: str, array: Array) -> Array:
    """Other values that a strict model is still likely to take."""
    if datatype_of(array) in FLOATS:
        return np.asarray(array.astype(np.float64) * 0.75)
    return np.roll(array, 1)


def _longer(array: Array, shape: Sequence[int]) -> Array:
    """A little longer, so that grouping by length still puts it in the same batch."""
    if datatype_of(array) == "STRING" and -1 not in shape:
        return object_array([f"{text} and so" for text in array.flat], array.shape)
    for axis, length in enumerate(array.shape):
        if shape[axis] == -1 and length:
            array = array.take(range(length + 2), axis, mode="wrap")
    return array
