"""Runs XGBoost models saved in its JSON or UBJSON format."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import InvalidConfig
from batchline.core.system.machine import usable_cores
from workers.runtimes.contributions import Explaining
from workers.runtimes.tabular import categories
from workers.runtimes.tabular.boosters import BoosterRuntime
from workers.runtimes.tabular.features import choose_features
from workers.runtimes.tabular.releases import check_file


class XgboostRuntime(BoosterRuntime, Explaining):
    """Runs an XGBoost booster on the worker's device."""

    library = "XGBoost"

    def load(self, path: Path, device: str) -> None:
        check_file(path / self.model)
        booster = self.booster = xgboost.Booster()
        try:
            # From bytes, XGBoost tells the format by the content instead of the suffix.
            booster.load_model(bytearray((path / self.model).read_bytes()))
        except (xgboost.core.XGBoostError, UnicodeError) as error:
            problem = (
                f"not a model that XGBoost {xgboost.__version__} reads; save it with "
                "save_model('model.ubj') or, for the binary format that 3.1 dropped, set "
                '`environment: {requirements: ["xgboost==3.0.5"]}`'
            )
            raise InvalidConfig(problem, self.model) from error
        booster.set_param({"nthread": self.options.threads or usable_cores()})
        if device != "cpu":
            booster.set_param({"device": device})
        learner = json.loads(booster.save_config())["learner"]
        # Releases before 2.0 have no such setting.
        if learner["generic_param"].get("device", "cpu") != device:
            problem = f"XGBoost {xgboost.__version__} cannot use {device} here"
            raise InvalidConfig(f"{problem}; use a worker with --device cpu")
        objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
        binary = objective == "binary:logistic" and sizes["num_target"] == "1"
        self.classifies = binary or objective.startswith("multi:")
        # This objective gives only the class, so its probabilities come from the margins.
        self._margins = objective == "multi:softmax"
        self._linear = learner["gradient_booster"]["name"] == "gblinear"
        # The scikit-learn classes stop at the best round of early stopping; a Booster does not.
        wrapper = booster.attr("scikit_learn")
        best = booster.attr("best_iteration") if wrapper else None
        self.rounds = (0, int(best) + 1 if best and not self._linear else 0)
        # Before 2.0 those classes saved their settings there, with NaN, which is not strict JSON.
        saved = json.loads(wrapper or "{}")
        missing = saved.get("missing") if self.options.missing is None else self.options.missing
        self.missing = np.nan if missing is None else missing
        features = choose_features(booster.feature_names or (), booster.num_features(), self.config)
        found = categories.of_xgboost(booster, features.names, self.config)
        self.features = features.with_categories(found, self.config)
        # XGBoost trains only on classes that count from 0. Releases that took others saved them.
        classes = saved.get("classes_") or range(int(sizes["num_class"]) or 2)
        self.name_classes(classes if self.classifies else ())
        self.load_conversion(path)

    def run(self, matrix: Array) -> Array:
        values: Array
        if self._linear:
            values = self._predict(matrix, self._margins)
        else:
            values = self.booster.inplace_predict(
                matrix,
                iteration_range=self.rounds,
                predict_type="margin" if self._margins else "value",
                missing=self.missing,
            )
        if self._margins:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        return values

    def contributions(self, inputs: Tensors) -> Array:
        matrix = xgboost.DMatrix(
            self.features.matrix(inputs),
            missing=self.missing,
            feature_types=self.booster.feature_types,
            enable_categorical=True,
        )
        values = self.booster.predict(
            matrix, pred_contribs=True, iteration_range=self.rounds, validate_features=False
        )
        return np.asarray(values)

    def contributing_columns(self) -> tuple[str, ...]:
        return self.features.names

    def run_library(self, data: Any) -> Tensors:
        values = self._predict(data, margins=False)
        return (
            {"label": self.classes[values.astype(int)]} if self._margins else self.outputs(values)
        )

    def _predict(self, data: Any, margins: bool) -> Array:
        matrix = xgboost.DMatrix(data, missing=self.missing, enable_categorical=True)
        values = self.booster.predict(
            matrix, output_margin=margins, iteration_range=self.rounds, validate_features=False
        )
        return np.asarray(values)


RUNTIME = XgboostRuntime
