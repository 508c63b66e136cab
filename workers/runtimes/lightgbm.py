"""LightGBM models in its text format. LightGBM predicts on the CPU, whatever the device."""

import re
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from batchline.core.errors import InvalidConfig
from batchline.core.tensors import Array, Tensors
from workers.runtimes.base import BuiltIn, Description, usable_cores
from workers.runtimes.features import choose_features, classified, describe_outputs


class LightgbmRuntime(BuiltIn):
    def load(self, path: Path, device: str) -> None:
        try:
            # Read as text, since Windows line ends would shift the offsets of the trees.
            text = (path / self.model).read_text("utf-8-sig")
            booster = self._booster = lightgbm.Booster(model_str=text)
        except (lightgbm.basic.LightGBMError, ValueError) as error:
            raise InvalidConfig(f"not a LightGBM model: {error}", self.model) from error
        objective = re.search(r"^objective=(\w+)", text, re.MULTILINE)
        self._classifies = bool(objective and objective[1].startswith(("binary", "multiclass")))
        self._threads = self.options.threads or usable_cores()
        names, width = booster.feature_name(), booster.num_feature()
        categories = self._categories(names)
        if names == [f"Column_{position}" for position in range(width)]:
            names = []
        self._features = choose_features(names, width, self.config, categories)

    def describe(self) -> Description:
        features = self._features
        outputs = describe_outputs(self._predict(np.zeros((2, features.width))))
        return Description(features.describe(), outputs, examples=features.examples())

    def predict(self, inputs: Tensors) -> Tensors:
        return self._predict(self._features.matrix(inputs, unknown_is_missing=True))

    def _predict(self, matrix: Array) -> Tensors:
        values = np.asarray(self._booster.predict(matrix, num_threads=self._threads))
        return classified(values) if self._classifies else {"prediction": values}

    def _categories(self, names: list[str]) -> dict[int, list[Any]]:
        """The file lists the categories of each pandas column, but not which column that was."""
        lists = self._booster.pandas_categorical or []
        positions = sorted(self._booster.params.get("categorical_feature") or ())
        if lists and len(positions) != len(lists):
            texts = {s.model_name for s in self.config.signature.inputs if s.datatype == "STRING"}
            positions = [position for position, name in enumerate(names) if name in texts]
            if len(positions) != len(lists):
                raise InvalidConfig(
                    f"the model has {len(lists)} lists of categories, and does not say for which "
                    "columns; declare the inputs, with those columns as STRING",
                    "signature.inputs",
                )
        return dict(zip(positions, lists, strict=False))


RUNTIME = LightgbmRuntime
