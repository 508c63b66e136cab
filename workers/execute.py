"""Run items through a loaded version: preprocess, batchify, predict, check, postprocess."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from batchline.core.batchifiers import make_batchifier
from batchline.core.checks import fit_row
from batchline.core.config import STACK
from batchline.core.errors import InvalidInput, InvalidOutput, ItemError, ModelError
from batchline.core.items import Block, Items, single
from batchline.core.parameters import parameters_key
from batchline.core.runtime import Runtime
from batchline.core.tensors import Misfit
from batchline.core.translator import Item, Translator
from batchline.core.versions import Version

logger = logging.getLogger(__name__)

# Entered around each call of the model, with the number of items in it.
Watch = Callable[[int], AbstractContextManager[object]]


class BrokenProcess(BaseException):
    """This process can no longer be trusted to run models, and must be replaced."""


class Executor:
    """A version that is loaded and can run. It knows nothing of requests or queues."""

    def __init__(self, version: Version, runtime: Runtime, translator: Translator | None) -> None:
        self.version = version
        self.runtime = runtime
        self.translator = translator
        self.max_items = version.max_items
        # How many items the engine may hand to one `run`.
        self.claim_items = self.max_items
        self._model = version.config.signature
        self._batchifier = make_batchifier(version.config.batchifier or STACK, self._model)
        self._takes_parameters = "parameters" in inspect.signature(runtime.predict).parameters

    def run(self, blocks: Sequence[Block], watch: Watch = nullcontext) -> Items:
        """Give each item exactly one result, under its index.

        The blocks were checked against the caller's signature, and no index is repeated.
        """
        results = Items(sum(map(len, blocks)))
        items: dict[int, Item] = {}
        if self.translator:
            blocks = list(self._preprocess(self.translator, blocks, items, results))
        for batch in self._batches(blocks):
            self._run_batch(batch, results, watch)
        if self.translator:
            results.blocks = list(self._postprocess(self.translator, items, results))
        return results

    def _batches(self, blocks: Sequence[Block]) -> Iterator[list[Block]]:
        alike: dict[bytes, list[Block]] = {}
        for block in blocks:
            if block.parameters and not self._takes_parameters:
                block = Block(block.indexes, block.tensors)
            alike.setdefault(parameters_key(block.parameters), []).append(block)
        for same_parameters in alike.values():
            for group in self._batchifier.group(same_parameters):
                yield from split(group, self.max_items)

    def _run_batch(self, batch: list[Block], results: Items, watch: Watch) -> None:
        indexes = [index for block in batch for index in block.indexes]
        try:
            with watch(len(indexes)):
                columns = self._call_model(batch, len(indexes))
        except Exception as error:
            failure = _as_result(error, self.version, log=len(indexes) == 1)
        else:
            self._check_outputs(columns, indexes, results)
            return
        # An error is kept only from an item run alone, so it cannot quote a neighbour.
        if len(indexes) == 1:
            results.errors[indexes[0]] = failure
        else:
            for half in split(batch, (len(indexes) + 1) // 2):
                self._run_batch(half, results, watch)

    def _call_model(self, batch: list[Block], count: int) -> dict[str, Any]:
        """Each declared output that the model gave, with exactly an entry an item."""
        tensors = self._batchifier.batchify(batch)
        inputs = {s.model_name: tensors[s.name] for s in self._model.inputs if s.name in tensors}
        extra = {"parameters": dict(batch[0].parameters)} if self._takes_parameters else {}
        returned = self.runtime.predict(inputs, **extra)
        if not isinstance(returned, Mapping):
            raise InvalidOutput(f"expected a dict of outputs, got {type(returned).__name__}")
        named = {
            spec.name: returned[spec.model_name]
            for spec in self._model.outputs
            if returned.get(spec.model_name) is not None
        }
        columns = {}
        for name, value in self._batchifier.unbatchify(named, batch).items():
            column = value if isinstance(value, list | tuple) else np.asarray(value)
            rows = 0 if isinstance(column, np.ndarray) and not column.ndim else len(column)
            if rows != count:
                raise InvalidOutput(f"the model returned {rows} rows for {count} items", name)
            columns[name] = column
        return columns

    def _check_outputs(self, columns: dict[str, Any], indexes: list[int], results: Items) -> None:
        # Results are copied: a model may reuse its output buffers for its next batch.
        specs = self._model.outputs
        try:
            if all(isinstance(columns.get(spec.name), np.ndarray) for spec in specs):
                tensors = {spec.name: spec.fit_column(columns[spec.name]).copy() for spec in specs}
                results.blocks.append(Block(indexes, tensors))
                return
        except Misfit:
            pass
        for position, index in enumerate(indexes):
            row = {
                name: _entry(column, position) for name, column in columns.items()
            }  # fmt: skip
            try:
                fitted = fit_row(specs, row, InvalidOutput)
                results.blocks.append(single(index, {n: a.copy() for n, a in fitted.items()}))
            except Exception as error:
                results.errors[index] = _as_result(error, self.version)

    def _preprocess(
        self,
        translator: Translator,
        blocks: Sequence[Block],
        items: dict[int, Item],
        results: Items,
    ) -> Iterator[Block]:
        own = {spec.name for spec in self.version.signature.parameters}
        own -= {spec.name for spec in self._model.parameters}
        for block in blocks:
            for_model = {name: v for name, v in block.parameters.items() if name not in own}
            for position, index in enumerate(block.indexes):
                item = items[index] = Item(block.row(position), dict(block.parameters))
                try:
                    tensors = fit_row(self._model.inputs, translator.preprocess(item), InvalidInput)
                except Exception as error:
                    results.errors[index] = _as_result(error, self.version)
                else:
                    yield single(index, tensors, for_model)

    def _postprocess(
        self, translator: Translator, items: dict[int, Item], results: Items
    ) -> Iterator[Block]:
        for block in results.blocks:
            for position, index in enumerate(block.indexes):
                try:
                    outputs = translator.postprocess(items[index], block.row(position))
                    tensors = fit_row(self.version.signature.outputs, outputs, InvalidOutput)
                except Exception as error:
                    results.errors[index] = _as_result(error, self.version)
                else:
                    yield single(index, tensors)


def split(blocks: Iterable[Block], size: int) -> Iterator[list[Block]]:
    """The same items in order, in runs of at most `size`."""
    run: list[Block] = []
    room = size
    for block in blocks:
        while len(block) > room:
            yield [*run, block.slice(0, room)]
            block, run, room = block.slice(room, len(block)), [], size
        run.append(block)
        room -= len(block)
        if not room:
            yield run
            run, room = [], size
    if run:
        yield run


def _entry(column: Any, position: int) -> object:
    """One item's part of an output. Frameworks' own tensors become arrays."""
    value = column[position]
    return np.asarray(value) if hasattr(value, "__array__") else value


def _as_result(error: Exception, version: Version, log: bool = True) -> ItemError:
    if isinstance(error, ItemError):
        return type(error)(error.message, error.path)
    if log:
        logger.warning("%s raised on an item", version, exc_info=error)
    message = f"{type(error).__name__}: {error}"[:1000]
    return ModelError(message.encode(errors="replace").decode())
