"""Runs items through a loaded version: preprocess, batchify, predict, check, postprocess."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchline.core.config.version_config import STACK
from batchline.core.data.batchifiers import Pad, make_batchifier, split
from batchline.core.data.checks import fit_row
from batchline.core.data.items import Block, Items, single
from batchline.core.data.parameters import parameters_key
from batchline.core.data.tensors import Misfit, Tensors
from batchline.core.errors import InvalidOutput
from batchline.core.interfaces.runtime import Runtime
from batchline.core.interfaces.translator import Translator
from batchline.core.system.machine import usable_cores
from batchline.core.versions import Version
from workers.execution.batch_capacity import BatchCapacity, elements
from workers.execution.devices import is_out_of_memory
from workers.execution.model_errors import BrokenProcess, as_result
from workers.execution.translate import Map, Translation
from workers.runtimes.base import BuiltIn
from workers.runtimes.contributions import (
    CONTRIBUTIONS,
    EXPLAINED,
    MAX_EXPLAINED_ITEMS,
    Explaining,
)

__all__ = ["BrokenProcess", "Executor", "Watch", "split"]

logger = logging.getLogger(__name__)

# Entered around each call of the model, with the number of items in it.
Watch = Callable[[int], AbstractContextManager[object]]


@dataclass(slots=True)
class _PreparedItems:
    """Some of a run's items, made ready for the model. Only one thread uses it at a time."""

    results: Items
    translation: Translation | None
    # Each batch, with its inputs if they were made ahead.
    batches: list[tuple[list[Block], Tensors | None]]

    def finish(self) -> Items:
        if self.translation:
            self.translation.postprocess(self.results)
        return self.results


class Executor:
    """Runs items through one loaded version. It knows nothing of requests or queues.

    A batch that raises is run again in halves, so that one bad item does not fail the others.
    """

    def __init__(
        self, version: Version, runtime: Runtime, translator: Translator | None, device: str = "cpu"
    ) -> None:
        self.version = version
        self.runtime = runtime
        if isinstance(runtime, BuiltIn):
            runtime.run_timeout_ms = version.config.batching.run_timeout_ms
        self.translator = translator
        self.max_items = version.max_items
        self._device = device
        self._gpu = device != "cpu"
        self._model = version.config.signature
        takes_gaps = isinstance(runtime, BuiltIn) and runtime.takes_gaps
        choice = version.config.batchifier or STACK
        self._batchifier = make_batchifier(choice, self._model, takes_gaps)
        self._takes_parameters = "parameters" in inspect.signature(runtime.predict).parameters
        self._capacity = BatchCapacity()
        self._slack = 4096 if self._gpu or getattr(runtime, "skips_padding", False) else 64
        self._each = (
            runtime.predict_each if isinstance(runtime, BuiltIn) and runtime.per_item else None
        )
        if self._each:
            # Nothing is padded, so items of any lengths can share a batch.
            self._slack = sys.maxsize

    @property
    def batches_a_claim(self) -> int:
        """Return how many batches `run` should get at once.

        That is several if it can overlap them on a GPU, or sort their items by length.
        """
        sorts = isinstance(self._batchifier, Pad) and self.max_items > 1
        return 4 if self._gpu or sorts else 1

    def edited(self, version: Version) -> "Executor":
        """Return an executor of the same loaded model, for an edit of its version."""
        return Executor(version, self.runtime, self.translator, self._device)

    def run(self, blocks: Sequence[Block], watch: Watch = nullcontext) -> Items:
        """Give each item exactly one result, under its index, or raise BrokenProcess.

        The blocks were checked against the caller's signature, and no index is repeated. The
        model is only ever called from this thread.
        """
        count = sum(map(len, blocks))
        if self._gpu and count > 1:
            return self._run_overlapped(blocks, count, watch)
        part = self._prepare(blocks)
        self._run_part(part, watch)
        return part.finish()

    def batches_of(self, blocks: Sequence[Block]) -> list[Tensors]:
        """Return the inputs with which `run` would call the model for these items."""
        return [self.model_inputs(batch) for batch, _ in self._prepare(blocks).batches]

    def _run_overlapped(self, blocks: Sequence[Block], count: int, watch: Watch) -> Items:
        """Run in parts, so that a helper thread prepares and finishes items while the GPU works."""
        # Without a translator the shapes are known, so items are grouped across the whole run.
        first, *rest = split(blocks, self.max_items) if self.translator else self._batches(blocks)
        threads = min(8, usable_cores())
        finishing: list[Future[Items]] = []
        with ThreadPoolExecutor(threads) as pool, ThreadPoolExecutor(1) as helper:
            each: Map = pool.map if self.translator and self.translator.parallel else map
            part = self._prepare(first, each)
            for following in rest:
                prepared = helper.submit(self._prepare, following, each, ahead=True)
                self._run_part(part, watch)
                finishing.append(helper.submit(part.finish))
                part = prepared.result()
            self._run_part(part, watch)
        results = Items(count)
        for done in [*(future.result() for future in finishing), part.finish()]:
            results.blocks += done.blocks
            results.errors |= done.errors
        return results

    def _prepare(
        self, blocks: Sequence[Block], each: Map = map, ahead: bool = False
    ) -> _PreparedItems:
        results = Items(sum(map(len, blocks)))
        translation = None
        if self.translator:
            translation = Translation(self.version, self.translator, self._batchifier.signature)
            blocks = translation.preprocess(blocks, results, each)
        batches = [(b, self._stage(b) if ahead else None) for b in self._batches(blocks)]
        return _PreparedItems(results, translation, batches)

    def _batches(self, blocks: Sequence[Block]) -> Iterator[list[Block]]:
        """Group items into batches whose parameters are equal and whose shapes can be joined."""
        alike: dict[bytes, list[Block]] = {}
        for block in blocks:
            if block.parameters and not (self._takes_parameters or self._explains(block)):
                block = Block(block.indexes, block.tensors)
            alike.setdefault(parameters_key(block.parameters), []).append(block)
        for same_parameters in alike.values():
            size = self.max_items
            if self._explains(same_parameters[0]):
                size = min(size, MAX_EXPLAINED_ITEMS)
            yield from self._batchifier.batches(same_parameters, size, self._slack)

    def _explains(self, block: Block) -> bool:
        return block.parameters == EXPLAINED and isinstance(self.runtime, Explaining)

    def _stage(self, batch: list[Block]) -> Tensors | None:
        """Return a batch's inputs as the runtime's `stage` places them, or None if that fails.

        The PyTorch runtimes put them in pinned memory.
        """
        try:
            inputs: Tensors = getattr(self.runtime, "stage", dict)(self.model_inputs(batch))
        except Exception:
            # The call makes them again, where a failure is dealt with.
            return None
        return inputs

    def model_inputs(self, batch: list[Block]) -> Tensors:
        """Return a batch's inputs as the runtime takes them."""
        tensors = self._batchifier.batchify(batch)
        return {s.model_name: tensors[s.name] for s in self._model.inputs if s.name in tensors}

    def _run_part(self, part: _PreparedItems, watch: Watch) -> None:
        for batch, inputs in part.batches:
            self._run_batch(batch, inputs, part.results, watch)

    def _run_batch(
        self, batch: list[Block], inputs: Tensors | None, results: Items, watch: Watch
    ) -> bool:
        """Run a batch, in halves if it fails. Return True if an item ran out of memory alone."""
        indexes = [index for block in batch for index in block.indexes]
        count = len(indexes)
        out_of_memory = False
        if count == 1 or self._capacity.fits(batch):
            try:
                with watch(count):
                    columns = self._call_model(batch, inputs, count)
            except Exception as error:
                failure = as_result(error, self.version, log=count == 1)
                out_of_memory = is_out_of_memory(error)
            else:
                self._check_outputs(columns, indexes, results)
                return False
            # An error is kept only from an item run alone, so it cannot quote a neighbour.
            if count == 1:
                results.errors[indexes[0]] = failure
                return out_of_memory
        halves = list(split(batch, (count + 1) // 2))
        too_large = [self._run_batch(half, None, results, watch) for half in halves]
        # An item that fits in no batch says nothing of how many others do.
        if out_of_memory and not any(too_large):
            logger.warning(
                "%s ran out of memory with %d items; halving",
                self.version,
                count,
                extra={"uid": self.version.uid},
            )
            self._capacity.limit(max(map(elements, halves)))
        return any(too_large)

    def _call_model(self, batch: list[Block], inputs: Tensors | None, count: int) -> dict[str, Any]:
        """Call the model, and return each declared output that it gave, with one row an item."""
        if self._each and count > 1:
            items = list(split(batch, 1))
            outputs = self._each([self.model_inputs(item) for item in items])
            rows = [self._columns(own, item, 1) for own, item in zip(outputs, items, strict=True)]
            return {name: [row[name][0] for row in rows] for name in rows[0]}
        extra = {"parameters": dict(batch[0].parameters)} if self._takes_parameters else {}
        returned = self.runtime.predict(inputs or self.model_inputs(batch), **extra)
        return self._columns(returned, batch, count)

    def _columns(self, returned: object, batch: list[Block], count: int) -> dict[str, Any]:
        if not isinstance(returned, Mapping):
            raise InvalidOutput(f"expected a dict of outputs, got {type(returned).__name__}")
        named = {
            spec.name: returned[spec.model_name]
            for spec in self._model.outputs
            if returned.get(spec.model_name) is not None
        }
        if isinstance(self.runtime, Explaining) and self._explains(batch[0]):
            named[CONTRIBUTIONS] = self.runtime.contributions(self.model_inputs(batch))
        columns = {}
        for name, value in self._batchifier.unbatchify(named, batch).items():
            column = value if isinstance(value, list | tuple) else np.asarray(value)
            rows = 0 if isinstance(column, np.ndarray) and not column.ndim else len(column)
            if rows != count:
                raise InvalidOutput(f"the model returned {rows} rows for {count} items", name)
            columns[name] = column
        return columns

    def _check_outputs(self, columns: dict[str, Any], indexes: list[int], results: Items) -> None:
        """Check the outputs against the signature: all at once if they fit, else item by item."""
        # Results are copied: a model may reuse its output buffers for its next batch.
        specs = self._model.outputs
        if CONTRIBUTIONS in columns:
            specs += self.version.signature.on_request
        try:
            if all(isinstance(columns.get(spec.name), np.ndarray) for spec in specs):
                tensors = {spec.name: spec.fit_column(columns[spec.name]).copy() for spec in specs}
                results.blocks.append(Block(indexes, tensors))
                return
        except Misfit:
            pass
        for position, index in enumerate(indexes):
            try:
                row = {name: _entry(column, position) for name, column in columns.items()}
                fitted = fit_row(specs, row, InvalidOutput)
                results.blocks.append(single(index, {n: a.copy() for n, a in fitted.items()}))
            except Exception as error:
                results.errors[index] = as_result(error, self.version)


def _entry(column: Any, position: int) -> object:
    """Return one item's part of an output. A framework's own tensor becomes an array."""
    value = column[position]
    return np.asarray(value) if hasattr(value, "__array__") else value
