"""Gives the contributions of a booster that is a scikit-learn estimator, or a pipeline's last."""

from importlib import import_module
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from batchline.core.data.tensors import Array
from workers.runtimes.contributions import by_class


def contributions_of(model: Any, data: Any) -> Array:
    """Return the contributions of the columns that reach the booster."""
    steps, booster = _split(model)
    for step in steps:
        data = step.transform(data)
    values = _CALLS[_library(booster)](booster, data)
    return np.asarray(values)


def columns_of(model: Any, names: tuple[str, ...]) -> tuple[str, ...] | None:
    """Name the columns that reach the booster, given the model's own, as `Explaining` does."""
    steps, booster = _split(model)
    if _library(booster) not in _CALLS:
        return None
    for step in steps:
        try:
            known = names if names and not hasattr(step, "feature_names_in_") else None
            names = tuple(map(str, step.get_feature_names_out(known)))
        except (AttributeError, ValueError):
            # A step need not name what it makes, but a later one may have seen the names.
            names = ()
    return names or tuple(map(str, getattr(booster, "feature_names_in_", ())))


def _split(model: Any) -> tuple[list[Any], Any]:
    """Return the steps that transform the data, and the estimator after them."""
    steps = []
    while isinstance(model := getattr(model, "best_estimator_", model), Pipeline):
        steps += [step for _, step in model.steps[:-1] if hasattr(step, "transform")]
        model = model[-1]
    return steps, model


def _library(estimator: Any) -> str:
    return type(estimator).__module__.partition(".")[0]


def _of_xgboost(model: Any, data: Any) -> Any:
    matrix = import_module("xgboost").DMatrix(data, missing=model.missing, enable_categorical=True)
    rounds = (0, getattr(model, "best_iteration", -1) + 1)
    return model.get_booster().predict(
        matrix, pred_contribs=True, iteration_range=rounds, validate_features=False
    )


def _of_lightgbm(model: Any, data: Any) -> Any:
    booster = getattr(model, "booster_", model)
    values = booster.predict(data, pred_contrib=True)
    # Sparse data gives a sparse matrix, or one for each class.
    parts = values if isinstance(values, list) else [values]
    dense = np.hstack([part.toarray() if hasattr(part, "toarray") else part for part in parts])
    return by_class(dense, booster.num_feature())


def _of_catboost(model: Any, data: Any) -> Any:
    pool = import_module("catboost").Pool(
        data,
        cat_features=model.get_cat_feature_indices() or None,
        text_features=model.get_text_feature_indices() or None,
    )
    return model.get_feature_importance(pool, type="ShapValues")


_CALLS = {"xgboost": _of_xgboost, "lightgbm": _of_lightgbm, "catboost": _of_catboost}
