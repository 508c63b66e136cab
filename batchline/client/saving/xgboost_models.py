"""Saves an XGBoost estimator or Booster in XGBoost's own format."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from batchline.client.saving.boosters import both_classes, categories_in
from batchline.client.saving.packages import environment_of
from batchline.client.saving.saved_model import SavedModel, not_a_model, not_fitted
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.estimators import estimator_answer
from batchline.core.data.tensors import Tensors


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    options: dict[str, Any] = {}
    if isinstance(model, xgboost.Booster):
        if not _has_rounds(model):
            raise not_fitted(model)
        booster, answer = model.copy(), partial(_answer, model)
        booster.set_attr(scikit_learn=None)
    elif isinstance(model, xgboost.XGBModel):
        if not model.__sklearn_is_fitted__():
            raise not_fitted(model)
        booster, answer = model.get_booster().copy(), partial(estimator_answer, model)
        is_classifier = isinstance(model, xgboost.XGBClassifier)
        if is_classifier != _classifies(booster) or type(model).__module__ != "xgboost.sklearn":
            # Its answers are not the booster's, as those of a classifier of several labels.
            from batchline.client.saving import estimators

            return estimators.save(model, folder, example, trust_code)
        # This tells the runtime to stop at the best round, as the estimator does.
        booster.set_attr(scikit_learn="{}")
        if is_classifier:
            options["classes"] = np.asarray(model.classes_).tolist()
        if model.missing is not None and not np.isnan(model.missing):
            options["missing"] = float(model.missing)
    else:
        raise not_a_model(model, "an XGBoost estimator or Booster")
    (folder / "model.ubj").write_bytes(booster.save_raw("ubj"))
    if lost := _lost_categories(booster, example):
        options["categories"] = lost
    config = VersionConfig("xgboost", options, environment=environment_of(["xgboost"]))
    return SavedModel(config, answer, columns=tuple(booster.feature_names or ()))


def _answer(booster: Any, rows: Any) -> Tensors:
    values = booster.predict(xgboost.DMatrix(rows, enable_categorical=True))
    if not _classifies(booster):
        return {"prediction": values}
    if _learner(booster)["objective"]["name"] == "multi:softmax":
        return {"label": values.astype(np.int64)}
    probabilities = both_classes(values)
    return {"label": probabilities.argmax(axis=1), "probabilities": probabilities}


def _has_rounds(booster: Any) -> bool:
    try:
        return bool(booster.num_boosted_rounds())
    except xgboost.core.XGBoostError:
        return False


def _learner(booster: Any) -> Any:
    return json.loads(booster.save_config())["learner"]


def _classifies(booster: Any) -> bool:
    learner = _learner(booster)
    objective, targets = learner["objective"]["name"], learner["learner_model_param"]["num_target"]
    return bool(objective.startswith("multi:") or (objective, targets) == ("binary:logistic", "1"))


def _lost_categories(booster: Any, example: Any) -> dict[str, list[Any]]:
    """Return the example's categories for the columns whose own the file does not hold in full.

    XGBoost saves none before 3.1, and since then cuts short those that are not ASCII.
    """
    saves_them = hasattr(booster, "get_categories")
    return {
        name: values
        for name, values in categories_in(example).items()
        if name in (booster.feature_names or ())
        and not (saves_them and all(str(value).isascii() for value in values))
    }
