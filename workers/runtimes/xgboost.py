"""XGBoost models in its JSON and UBJSON formats."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import xgboost

from batchline.core.errors import InvalidConfig
from batchline.core.tensors import Array, Tensors
from workers.runtimes.base import BuiltIn, Description, usable_cores
from workers.runtimes.features import choose_features, classified, describe_outputs


class XgboostRuntime(BuiltIn):
    def load(self, path: Path, device: str) -> None:
        booster = self._booster = xgboost.Booster()
        try:
            # From bytes, XGBoost tells the format by the content instead of the suffix.
            booster.load_model(bytearray((path / self.model).read_bytes()))
        except (xgboost.core.XGBoostError, UnicodeError) as error:
            problem = "not a model that this XGBoost reads; save it with save_model('model.ubj')"
            raise InvalidConfig(problem, self.model) from error
        booster.set_param({"nthread": self.options.threads or usable_cores(), "device": device})
        learner = orjson.loads(booster.save_config())["learner"]
        if learner["generic_param"]["device"] != device:
            raise InvalidConfig(f"XGBoost cannot use {device}; use a worker with --device cpu")
        self._objective = learner["objective"]["name"]
        self._linear = learner["gradient_booster"]["name"] == "gblinear"
        # The scikit-learn classes stop at the best round of early stopping; a Booster does not.
        best = booster.attr("best_iteration") if booster.attr("scikit_learn") else None
        self._rounds = (0, int(best) + 1 if best and not self._linear else 0)
        self._notes: list[str] = []
        names, width = booster.feature_names or (), booster.num_features()
        self._features = choose_features(names, width, self.config, self._categories())

    def describe(self) -> Description:
        features = self._features
        outputs = describe_outputs(self._predict(np.zeros((2, features.width))))
        examples, notes = features.examples(), tuple(self._notes)
        return Description(features.describe(), outputs, examples=examples, notes=notes)

    def predict(self, inputs: Tensors) -> Tensors:
        return self._predict(self._features.matrix(inputs, unknown_is_missing=False))

    def _predict(self, matrix: Array) -> Tensors:
        # This objective gives only the class, so its probabilities come from the margins.
        margins = self._objective == "multi:softmax"
        values: Array
        if self._linear:
            data = xgboost.DMatrix(matrix)
            values = self._booster.predict(data, output_margin=margins, validate_features=False)
        else:
            kind = "margin" if margins else "value"
            values = self._booster.inplace_predict(
                matrix, iteration_range=self._rounds, predict_type=kind
            )
        if margins:
            values = np.exp(values - values.max(axis=1, keepdims=True))
            values /= values.sum(axis=1, keepdims=True)
        binary = self._objective == "binary:logistic" and values.ndim == 1
        if binary or self._objective.startswith("multi:"):
            return classified(values)
        return {"prediction": values}

    def _categories(self) -> dict[int, list[Any]]:
        """XGBoost 3.1 and later keep them in the model, and show them only as Arrow or JSON."""
        coded = [i for i, kind in enumerate(self._booster.feature_types or ()) if kind == "c"]
        if not coded:
            return {}
        trees = orjson.loads(self._booster.save_raw("json"))["learner"]["gradient_booster"]
        columns = trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", [])
        categories = {i: _values(columns[i]) for i in coded if i < len(columns)}
        for position in coded:
            if not categories.get(position):
                name = (self._booster.feature_names or range(position + 1))[position]
                self._notes.append(
                    f"The column {name} takes its category's code, since the model does not hold "
                    "its categories in full. The table translator can name them."
                )
        return {position: values for position, values in categories.items() if values}


def _values(column: dict[str, Any]) -> list[Any]:
    values: list[Any] = column["values"]
    if "offsets" not in column:
        return values
    if not all(0 <= byte < 128 for byte in values):
        # XGBoost counts characters where it means bytes, and so cuts such names short.
        return []
    return [bytes(values[start:stop]).decode() for start, stop in pairwise(column["offsets"])]


RUNTIME = XgboostRuntime
