"""Implements the `table` translator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import TEXTS, Tensors, object_array
from batchline.core.interfaces.translator import Item
from batchline.translators.built_in import BuiltInTranslator
from batchline.translators.model import bad_option, choose_output, listed
from batchline.translators.options import Column, TableOptions
from batchline.translators.scores import Classes
from batchline.translators.tabular.columns import ColumnEncoder


class TableTranslator(BuiltInTranslator):
    """Takes a row of named columns, and encodes it for the model.

    With labels, it returns a label and probabilities. Otherwise it returns the model's outputs.
    """

    Options = TableOptions

    def load(self, path: Path, model: Signature) -> Signature:
        options: TableOptions = self.options
        columns = [Column(c) if isinstance(c, str) else c for c in options.columns]
        self._encoders = _shared_row(columns, model) or _input_each(columns, model)
        self._model = model
        outputs = model.outputs
        if options.labels:
            output = choose_output(model, options.output, (0, 1), ["probabilities", "logits"])
            usual = "softmax" if output.name == "logits" else "none"
            usual = "sigmoid" if usual == "softmax" and output.shape in ((), (1,)) else usual
            # Registration decides the activation; `usual` serves until then.
            self.classes = Classes(output, options.labels, options.activation or usual)
            self._names = object_array(options.labels, [len(options.labels)])
            outputs = (
                TensorSpec("label", "STRING", (), classes=options.labels),
                TensorSpec("probabilities", "FP32", self._names.shape, classes=options.labels),
                TensorSpec("classes", "STRING", self._names.shape),
            )
        elif options.output or options.activation:
            raise bad_option("labels", "output and activation are only read with labels")
        inputs = tuple(encoder.spec for encoder in self._encoders)
        return Signature(inputs, outputs, model.parameters, model.any_parameters)

    def check_declared(self) -> None:
        known = self._model.inputs[0].columns
        positions = {name: position for position, name in enumerate(known)}
        position = 0
        for encoder in self._encoders:
            if positions.get(encoder.column.name, position) != position:
                raise bad_option("columns", f"the model's order is {', '.join(known[:50])}")
            position += encoder.width

    def preprocess(self, item: Item) -> Mapping[str, Any]:
        inputs: dict[str, Any] = {}
        for encoder in self._encoders:
            values = encoder.read(item.inputs)
            if values is None:
                inputs[encoder.target.name] = None
            elif encoder.target.shape:
                inputs.setdefault(encoder.target.name, []).extend(values)
            else:
                (inputs[encoder.target.name],) = values
        return inputs

    def postprocess(self, item: Item, outputs: Tensors) -> Mapping[str, Any]:
        if self.classes is None:
            return outputs
        scores = self.classes.scores(outputs)
        label = self._names[np.argmax(scores)]
        return {"label": label, "probabilities": scores, "classes": self._names}


def _shared_row(columns: list[Column], model: Signature) -> list[ColumnEncoder]:
    """Return the encoders for a model that takes one row of numbers, or [] for any other model."""
    if len(model.inputs) != 1:
        return []
    (target,) = model.inputs
    if len(target.shape) != 1 or target.datatype in TEXTS or (not columns and target.shape == (1,)):
        return []
    row = [ColumnEncoder(c, target, shared=True) for c in columns or map(Column, target.columns)]
    width = sum(encoder.width for encoder in row)
    if not row or not target.accepts_shape((width,)):
        raise bad_option(
            "columns", f"they give {width} numbers; the model takes {listed([target])}"
        )
    return row


def _input_each(columns: list[Column], model: Signature) -> list[ColumnEncoder]:
    """Return the encoders for a model that has an input for each column.

    Columns that the options leave out pass unchanged.
    """
    declared = {column.name: column for column in columns}
    row = [
        ColumnEncoder(declared.pop(s.name, Column(s.name)), s, shared=False) for s in model.inputs
    ]
    for name in declared:
        raise bad_option("columns", f"the model has no {name}; it takes {listed(model.inputs)}")
    for encoder in row:
        scalar = not encoder.target.shape and encoder.width == 1
        if not scalar and not encoder.target.accepts_shape((encoder.width,)):
            raise bad_option("columns", f"one column cannot fill {listed([encoder.target])}")
    return row
