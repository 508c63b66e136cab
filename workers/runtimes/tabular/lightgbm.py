"""Runs LightGBM models saved in its text format."""

import re
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.system.machine import usable_cores
from workers.runtimes.contributions import Explaining, by_class
from workers.runtimes.tabular import categories
from workers.runtimes.tabular.boosters import BoosterRuntime
from workers.runtimes.tabular.features import choose_features


class LightgbmRuntime(BoosterRuntime, Explaining):
    """Runs a LightGBM booster. It predicts on the CPU, whatever the worker's device."""

    library = "LightGBM"

    def load(self, path: Path, device: str) -> None:
        try:
            # Read as text, since Windows line ends would shift the offsets of the trees.
            text = (path / self.model).read_text("utf-8-sig")
            booster = self.booster = lightgbm.Booster(model_str=text)
        except (lightgbm.basic.LightGBMError, ValueError) as error:
            raise InvalidConfig(f"not a LightGBM model: {error}", self.model) from error
        objective = re.search(r"^objective=(\w+)", text, re.MULTILINE)
        self.classifies = bool(objective and objective[1].startswith(("binary", "multiclass")))
        self._threads = self.options.threads or usable_cores()
        names, width = booster.feature_name(), booster.num_feature()
        if names == [f"Column_{position}" for position in range(width)]:
            names = []
        features = choose_features(names, width, self.config)
        found = categories.of_lightgbm(booster, features.names, self.config)
        self.features = features.with_categories(found, self.config)
        # LGBMClassifier numbers any classes from 0, and the file does not keep them.
        self.name_classes()
        self.load_conversion(path)

    def run(self, matrix: Array) -> Array:
        return np.asarray(self.booster.predict(matrix, num_threads=self._threads))

    def contributions(self, inputs: Tensors) -> Array:
        matrix = self.features.matrix(inputs)
        values = self.booster.predict(matrix, pred_contrib=True, num_threads=self._threads)
        return by_class(values, self.features.width)

    def contributing_columns(self) -> tuple[str, ...]:
        return self.features.names

    def run_library(self, data: Any) -> Tensors:
        return self.outputs(np.asarray(self.booster.predict(data)))


RUNTIME = LightgbmRuntime
