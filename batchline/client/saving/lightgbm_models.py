"""Saves a LightGBM estimator or Booster in LightGBM's own format."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm

from batchline.client.saving.boosters import both_classes, categories_in
from batchline.client.saving.packages import environment_of
from batchline.client.saving.saved_model import SavedModel, cause_of, not_a_model, not_fitted
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.estimators import estimator_answer
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidConfig


def save(model: Any, folder: Path, example: Any, trust_code: bool) -> SavedModel:
    is_estimator = isinstance(model, lightgbm.LGBMModel)
    if not (is_estimator or isinstance(model, lightgbm.Booster)):
        raise not_a_model(model, "a LightGBM estimator or Booster")
    if not (model.__sklearn_is_fitted__() if is_estimator else model.num_trees()):
        raise not_fitted(model)
    booster = model.booster_ if is_estimator else model
    try:
        # It stops at the best round of early stopping, as `predict` does.
        text = booster.model_to_string()
    except (TypeError, ValueError) as error:
        raise InvalidConfig(
            f"LightGBM cannot save the model ({cause_of(error)}); train it on categories that are "
            "texts or numbers"
        ) from error
    classifies = bool(re.search(r"^objective=(binary|multiclass)", text, re.MULTILINE))
    options: dict[str, Any] = {}
    answer = partial(_answer, booster, classifies)
    if is_estimator:
        is_classifier = isinstance(model, lightgbm.LGBMClassifier)
        if is_classifier != classifies or type(model).__module__ != "lightgbm.sklearn":
            # Its answers are not the booster's, as those of a regressor on a binary objective.
            from batchline.client.saving import estimators

            return estimators.save(model, folder, example, trust_code)
        answer = partial(estimator_answer, model)
        if is_classifier:
            options["classes"] = model.classes_.tolist()
    (folder / "model.lgb").write_bytes(text.encode())
    names = () if booster.feature_name()[0] == "Column_0" else tuple(booster.feature_name())
    # The file lists categories without saying whose they are.
    coded = [name for name in categories_in(example) if name.replace(" ", "_") in names]
    if coded and len(coded) == len(booster.pandas_categorical or ()):
        options["category_columns"] = coded
    config = VersionConfig("lightgbm", options, environment=environment_of(["lightgbm"]))
    return SavedModel(config, answer, columns=names)


def _answer(booster: Any, classifies: bool, rows: Any) -> Tensors:
    if not classifies:
        return {"prediction": booster.predict(rows)}
    probabilities = both_classes(booster.predict(rows))
    return {"class_index": probabilities.argmax(axis=1), "probabilities": probabilities}
