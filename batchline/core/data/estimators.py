"""Calls a model of tables and names its outputs, alike for the runtimes and for the client."""

import json
from functools import partial
from typing import Any

import numpy as np

from batchline.core.data.tensors import Array, Tensors

# The losses for which `CatBoostRegressor` does not give the trees' raw sum.
_CATBOOST_PREDICTIONS = {
    "Poisson": "Exponent",
    "Tweedie": "Exponent",
    "RMSEWithUncertainty": "RMSEWithUncertainty",
}


def estimator_methods(model: Any) -> dict[str, str]:
    """Return each output's name, with the estimator's method that gives it."""
    if not hasattr(model, "predict"):
        return {"transformed": "transform"}
    # With several targets, the classes are a list for each. CatBoost's regressor has an empty one.
    classes = getattr(model, "classes_", None)
    if not (isinstance(classes, np.ndarray) and classes.size):
        return {"prediction": "predict"}
    likely = {"probabilities": "predict_proba"} if hasattr(model, "predict_proba") else {}
    return {"label": "predict"} | likely


def call_estimator(model: Any, method: str, data: Any) -> Array:
    """Call one of those methods, and return its result as a dense array."""
    result = getattr(model, method)(data)
    array = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
    # Among several classes, CatBoost gives each row's label in a list of its own.
    is_label = method == estimator_methods(model).get("label")
    return array[:, 0] if is_label and array.shape[1:] == (1,) else array


def estimator_answer(model: Any, data: Any) -> Tensors:
    """Return all of an estimator's outputs, each from its own call."""
    methods = estimator_methods(model)
    return {name: call_estimator(model, method, data) for name, method in methods.items()}


def catboost_columns(model: Any) -> tuple[str, ...]:
    """Return the names of a CatBoost model's columns, or nothing if it only numbers them."""
    names = tuple(model.feature_names_)
    return () if names == tuple(map(str, range(len(names)))) else names


def catboost_loss(model: Any) -> str:
    """Return the name of a CatBoost model's loss, or "" if it records none."""
    params = json.loads(model.get_metadata().get("params", "{}"))
    return str(params.get("loss_function", {}).get("type", ""))


def catboost_answer(model: Any, data: Any, **options: Any) -> Tensors:
    """Return what CatBoost's classifier or regressor gives, whichever class holds the model."""
    predict = partial(model.predict, data, **options)
    if len(model.classes_):
        labels = np.asarray(predict(prediction_type="Class"))
        # Among several classes, each row's label comes in a list of its own.
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        return {"label": labels, "probabilities": predict(prediction_type="Probability")}
    kind = _CATBOOST_PREDICTIONS.get(catboost_loss(model))
    return {"prediction": predict(prediction_type=kind) if kind else predict()}
