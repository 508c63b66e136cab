"""Converts the estimator that ends a scikit-learn model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from batchline.core.config.version_config import VersionConfig
from batchline.core.data.tensors import Tensors
from workers.optimization.converters.tables import boosters, samples, sklearn_trees
from workers.optimization.converters.tables.ensembles import Ensemble
from workers.optimization.converters.tables.lookups import codes_of
from workers.optimization.converters.tables.samples import Stays, is_frame
from workers.optimization.converters.tables.skl2onnx_graphs import graph_of
from workers.runtimes.tabular import categories
from workers.runtimes.tabular.converted.estimators import GraphEstimator
from workers.runtimes.tabular.converted.transformers import Branch, Branches, Serial


def library_of(step: Any) -> str:
    return type(step).__module__.partition(".")[0]


def reader_of(model: Any) -> Callable[[Any], Ensemble] | None:
    """Return what reads an estimator's trees, or None if it is no model of trees."""
    if (library := library_of(model)) != "sklearn":
        return _BOOSTERS.get(library)
    name = type(model).__name__.removesuffix("Classifier").removesuffix("Regressor")
    return sklearn_trees.READERS.get(name)


def has_trees(model: Any) -> bool:
    """Return whether an estimator may hold trees, as one that wraps others does."""
    wraps = any(hasattr(model, name) for name in ("estimator", "estimators", "regressor"))
    return wraps or reader_of(model) is not None or library_of(model) != "sklearn"


def _of_xgboost(model: Any) -> Ensemble:
    rounds = getattr(model, "best_iteration", -1) + 1
    return _with_classes(boosters.of_xgboost(model.get_booster(), rounds, model.missing), model)


def _of_lightgbm(model: Any) -> Ensemble:
    return _with_classes(boosters.of_lightgbm(getattr(model, "booster_", model)), model)


def _with_classes(ensemble: Ensemble, model: Any) -> Ensemble:
    ensemble.settings["classes"] = np.asarray(getattr(model, "classes_", ())).tolist()
    return ensemble


_BOOSTERS = {"xgboost": _of_xgboost, "lightgbm": _of_lightgbm, "catboost": boosters.of_catboost}


def category_codes(model: Any, data: Any, known: dict[str, Any]) -> Branches | None:
    """Return the step that gives a booster the codes of a frame's categories, if it has any.

    `known` has the categories of the columns that come straight from the version's inputs.
    """
    coded = [at for at, d in enumerate(data.dtypes) if d == "category"] if is_frame(data) else []
    if not coded or library_of(model) not in ("xgboost", "lightgbm"):
        return None
    if library_of(model) == "lightgbm":
        lists, error = getattr(model, "booster_", model).pandas_categorical, ""
    else:
        names = [None if str(label) in known else str(label) for label in data.columns]
        found = known | categories.of_xgboost(model.get_booster(), names, VersionConfig()).values
        lists = [found.get(str(data.columns[at])) for at in coded]
        error = "XGBoost does not know a category"
    if len(lists or ()) != len(coded) or any(values is None for values in lists):
        raise Stays("it does not record its categories")
    branches: list[Branch] = []
    for position in range(data.shape[1]):
        if position in coded:
            branches.append(Branch([position], codes_of(lists[coded.index(position)], error)))
        elif branches and position - 1 not in coded:
            branches[-1].positions += [position]  # type: ignore[operator]
        else:
            branches.append(Branch([position], Serial()))
    return Branches(branches)


def graph_estimator(model: Any, data: Any, outputs: Tensors, lossy: bool) -> GraphEstimator:
    """Convert an estimator with skl2onnx. `outputs` are its own for the data."""
    if library_of(model) != "sklearn":
        raise Stays("it is not one of scikit-learn's own")
    if hasattr(model, "kneighbors") and not lossy:
        raise Stays("ONNX Runtime chooses otherwise among neighbours that are equally near")
    samples.require_numbers(data)
    single = lossy or any(values.dtype == np.float32 for values in outputs.values())
    return GraphEstimator(
        graph=graph_of(model, data.shape[1], single, lossy),
        outputs=[(name, a.dtype.str, list(a.shape[1:])) for name, a in outputs.items()],
    )
