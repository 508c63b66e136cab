"""Calls a version's translator item by item, and checks what it returns."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from batchline.core.data.checks import fit_row
from batchline.core.data.items import Block, Items, join_alike, single
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Tensors
from batchline.core.data.text_extras import ANSWERS, QUESTION
from batchline.core.errors import InvalidInput, InvalidOutput, ItemError, ModelError
from batchline.core.interfaces.translator import Item, Translator
from batchline.core.versions import Version
from batchline.translators.built_in import BuiltInTranslator
from workers.execution.model_errors import as_result

# `map`, or a thread pool's.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


class Translation:
    """Takes some items through a translator. Call `preprocess` once, then `postprocess` once."""

    def __init__(self, version: Version, translator: Translator, model: Signature) -> None:
        self._version = version
        self._caller = version.reporting_signature
        self._translator = translator
        self._model = model
        self._items: dict[int, Item] = {}
        # The results of items that the translator answered alone.
        self._answered: list[Block] = []

    def preprocess(self, blocks: Sequence[Block], results: Items, each: Map = map) -> list[Block]:
        """Return the model's inputs, a block an item. A failed item's error goes in `results`."""
        own = {spec.name for spec in self._caller.parameters}
        own -= {spec.name for spec in self._model.parameters}
        # A version that takes any parameters may have one of that name for a purpose of its own.
        answers = QUESTION in self._caller.parameters
        waiting = []
        for block in blocks:
            for_model = {name: v for name, v in block.parameters.items() if name not in own}
            for position, index in enumerate(block.indexes):
                # Items of one request share their parameters, and a translator may change them.
                parameters = copy.deepcopy(block.parameters) if block.parameters else {}
                self._items[index] = Item(block.row(position), parameters)
                if answers and QUESTION.name in parameters:
                    self._answer(index, results)
                else:
                    waiting.append((index, for_model))
        ready = []
        rows = each(self._inputs, [self._items[index] for index, _ in waiting])
        for (index, for_model), row in zip(waiting, rows, strict=True):
            if isinstance(row, ItemError):
                results.errors[index] = row
            else:
                ready.append(single(index, row, for_model))
        return ready

    def postprocess(self, results: Items) -> None:
        """Replace the model's outputs in `results` with the caller's."""
        finished = self._answered
        for block in results.blocks:
            for position, index in enumerate(block.indexes):
                try:
                    outputs = self._translator.postprocess(self._items[index], block.row(position))
                    row = _checked(outputs, self._caller.outputs, InvalidOutput)
                except Exception as error:
                    results.errors[index] = as_result(error, self._version)
                else:
                    finished.append(single(index, row))
        results.blocks = join_alike(finished)

    def _answer(self, index: int, results: Items) -> None:
        try:
            assert isinstance(self._translator, BuiltInTranslator)
            row = _checked(self._translator.answer(self._items[index]), ANSWERS, InvalidOutput)
        except Exception as error:
            results.errors[index] = as_result(error, self._version)
        else:
            self._answered.append(single(index, row))

    def _inputs(self, item: Item) -> Tensors | ItemError:
        try:
            return _checked(self._translator.preprocess(item), self._model.inputs, InvalidInput)
        except Exception as error:
            return as_result(error, self._version)


def _checked(row: object, specs: Sequence[TensorSpec], failure: type[ItemError]) -> Tensors:
    if not isinstance(row, Mapping):
        raise ModelError(f"expected a dict from the translator, got {type(row).__name__}")
    # Copied, since a translator may fill the same buffer for the next item.
    return {name: array.copy() for name, array in fit_row(specs, row, failure).items()}
