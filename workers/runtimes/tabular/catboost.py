"""Runs CatBoost models saved in its own format, `.cbm`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import catboost
import numpy as np
import pandas

from batchline.core.data.columns import NA_VALUES
from batchline.core.data.estimators import catboost_answer, catboost_columns, catboost_loss
from batchline.core.data.tensors import TEXTS, Array, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.system.machine import usable_cores
from workers.runtimes.base import ArtifactTensor, Description
from workers.runtimes.contributions import Explaining
from workers.runtimes.tabular import features
from workers.runtimes.tabular.converted.shortcut import Convertible
from workers.runtimes.tabular.frames import Frames

_SEVERAL_LABELS = ("MultiLogloss", "MultiCrossEntropy")
_BOOLEANS = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
_UNSEEN = "a category that no table has"


class CatboostRuntime(Convertible, Explaining):
    """Runs a CatBoost model on the CPU. CatBoost itself reads its categories and texts."""

    def load(self, path: Path, device: str) -> None:
        model = self.booster = catboost.CatBoost()
        try:
            model.load_model(str(path / self.model))
        except catboost.CatBoostError as error:
            problem = f"not a model that CatBoost {catboost.__version__} reads; save it with "
            raise InvalidConfig(f"{problem}save_model('model.cbm')", self.model) from error
        self._threads = self.options.threads or usable_cores()
        self._kinds = {
            "cat_features": model.get_cat_feature_indices(),
            "text_features": model.get_text_feature_indices(),
            "embedding_features": model.get_embedding_feature_indices(),
        }
        self._not_numbers = {at: kind for kind, places in self._kinds.items() for at in places}
        names = catboost_columns(model)
        if self._not_numbers and not (names or self.config.signature.inputs):
            # A row of numbers could not hold them.
            names = tuple(model.feature_names_)
        self.features = features.choose_features(names, len(model.feature_names_), self.config)
        self._frames = Frames(self.config.signature.inputs)
        self.load_conversion(path)

    def describe(self) -> Description:
        inputs = self.features.describe()
        if not self.features.row:
            inputs = tuple(self._column(at, tensor) for at, tensor in enumerate(inputs))
        elif self._not_numbers:
            inputs = (ArtifactTensor(self.features.row, None, (-1, self.features.width)),)
        return Description(inputs, self._outputs())

    def predict_in_library(self, inputs: Tensors) -> Tensors:
        return catboost_answer(self.booster, self._pool(inputs), thread_count=self._threads)

    def contributions(self, inputs: Tensors) -> Array:
        values = self.booster.get_feature_importance(
            self._pool(inputs), type="ShapValues", thread_count=self._threads
        )
        return np.asarray(values)

    def contributing_columns(self) -> tuple[str, ...]:
        return self.features.names

    def gives_probabilities(self, output: str) -> bool:
        return output == "probabilities"

    def _pool(self, inputs: Tensors) -> Any:
        data = self._data(inputs)
        for position, name in enumerate(self.features.names):
            if (spec := self._frames.specs.get(name)) and spec.digits:
                data = self._with_booleans(data, data.columns[position])
        return self._as_pool(data)

    def _as_pool(self, data: Any) -> Any:
        kinds = {kind: places or None for kind, places in self._kinds.items()}
        return catboost.Pool(data, thread_count=self._threads, **kinds)

    def _with_booleans(self, frame: Any, column: str) -> Any:
        """Read a file's True and False as booleans, unless the model knows them as texts.

        The file does not say which it was trained on. It knows a text if the answer differs from
        that for a category that it never saw.
        """
        cells = frame[column].astype(object)
        digits = cells.map(_BOOLEANS)
        if digits.isna().all():
            return frame
        given, unseen = (
            self.booster.predict(self._as_pool(data), thread_count=self._threads)
            for data in (frame, frame.assign(**{column: _UNSEEN}))
        )
        unknown = (given == unseen).reshape(len(frame), -1).all(axis=1)
        return frame.assign(**{column: cells.mask(unknown & digits.notna(), digits)})

    def _data(self, inputs: Tensors) -> Any:
        if row := self.features.row:
            return inputs[row]
        rows, columns = features.count_rows(inputs), {}
        for position, name in enumerate(self.features.names):
            spec, cells = self._frames.specs.get(name), inputs.get(name)
            if position in self._not_numbers or (spec and spec.datatype in TEXTS):
                columns[position] = self._frames.column(name, cells, rows)
            else:
                # CatBoost takes NaN for a gap, and not the NA of pandas' own dtypes.
                gaps = np.full(rows, np.nan)
                columns[position] = gaps if cells is None else np.ma.filled(cells * 1.0, np.nan)
        return pandas.DataFrame(columns).set_axis(self.booster.feature_names_, axis=1)

    def _column(self, position: int, as_number: ArtifactTensor) -> ArtifactTensor:
        """Describe one column. Only a column of numbers may have gaps."""
        name, kind = as_number.name, self._not_numbers.get(position)
        declared = self._frames.specs.get(name)
        if kind == "embedding_features":
            return ArtifactTensor(name, "FP64", (-1, -1), also=features.NUMBERS)
        if declared and (declared.datatype in TEXTS) != bool(kind):
            # Such as a date that counts as a number, or a category that is one.
            return ArtifactTensor(name, declared.datatype, (-1,), nullable=not kind)
        if kind is None:
            return as_number
        # The file holds only hashes of the categories, and 7 has the hash of "7".
        text = ArtifactTensor(name, "STRING", (-1,), not_missing=tuple(sorted(NA_VALUES)))
        return replace(text, digits=kind == "cat_features" and not declared)

    def _outputs(self) -> tuple[ArtifactTensor, ...]:
        model = self.booster
        width = np.size(model.get_scale_and_bias()[1])
        shape = (-1, width) if width > 1 else (-1,)
        numbers = ArtifactTensor("prediction", "FP64", shape, also=features.NUMBERS)
        classes = tuple(model.classes_.tolist())
        if not classes:
            return (numbers,)
        if catboost_loss(model) in _SEVERAL_LABELS:
            label = replace(numbers, name="label", datatype="INT64")
            return label, replace(numbers, name="probabilities")
        label = features.column("label", features.datatype_of_values(classes))
        return (
            replace(label, classes=classes, booleans=False),
            replace(numbers, name="probabilities", shape=(-1, len(classes)), classes=classes),
        )


RUNTIME = CatboostRuntime
