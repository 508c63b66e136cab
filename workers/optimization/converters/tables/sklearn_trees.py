"""Reads scikit-learn's trees, forests and gradient boosting through skl2onnx."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workers.optimization.converters.tables.ensembles import IN_SET, Ensemble
from workers.optimization.converters.tables.samples import Stays
from workers.optimization.converters.tables.skl2onnx_graphs import import_skl2onnx


def _of_forest(model: Any) -> Ensemble:
    classes = _classes(model)
    trees = getattr(model, "estimators_", [model])
    base = np.zeros(len(classes) or model.n_outputs_)
    settings = {"classes": classes, "divisor": len(trees)}
    ensemble = Ensemble(base=base, compares_single=True, settings=settings)
    for number, each in enumerate(trees):
        # Before 1.4 a classifier's leaves held counts.
        counts = bool(classes) and not np.isclose(each.tree_.value[0].sum(), 1)
        _add_tree(ensemble, each.tree_, number, counts=counts)
    return ensemble


def _of_gradient_boosting(model: Any) -> Ensemble:
    if model.init not in (None, "zero"):
        raise Stays("it starts from another estimator")
    classes, groups = _classes(model), model.estimators_.shape[1]
    base = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    settings = {"classes": classes, "groups": groups, "link": _link_of(classes)}
    # Before 1.4 its losses had no links, and it picked the likeliest class.
    if hasattr(getattr(model, "_loss", None), "link"):
        settings["picks_by"] = "sign"
    if model.loss == "exponential":
        settings["divisor"] = 0.5
    ensemble = Ensemble(base=base, compares_single=True, settings=settings)
    for number, each in enumerate(model.estimators_.ravel()):
        _add_tree(ensemble, each.tree_, number, model.learning_rate, number % groups)
    return ensemble


def _of_histograms(model: Any) -> Ensemble:
    classes, groups = _classes(model), model.n_trees_per_iteration_
    link = "exp" if model.loss in ("poisson", "gamma") else _link_of(classes)
    settings = {"classes": classes, "groups": groups, "link": link, "picks_by": "score"}
    ensemble = Ensemble(base=np.ravel(model._baseline_prediction), settings=settings)
    attributes = ensemble.attributes
    add = import_skl2onnx(
        ".common.tree_ensemble"
    ).add_tree_to_attribute_pairs_hist_gradient_boosting
    for number, tree in enumerate(tree for trees in model._predictors for tree in trees):
        start = len(attributes["nodes_modes"])
        add(attributes, False, tree, number, 1.0, number % groups, False)
        # skl2onnx takes a split by categories for one by a threshold.
        for at in np.flatnonzero(tree.nodes["is_categorical"] & (tree.nodes["is_leaf"] == 0)):
            if getattr(model, "_preprocessor", None) is None:
                raise Stays("its release of scikit-learn does not encode its categories")
            words = tree.raw_left_cat_bitsets[tree.nodes["bitset_idx"][at]].astype("<u4")
            bits = np.unpackbits(words.view(np.uint8), bitorder="little")
            attributes["nodes_modes"][start + at] = IN_SET
            attributes["nodes_values"][start + at] = len(ensemble.sets)
            ensemble.sets.append(np.flatnonzero(bits).tolist())
    return ensemble


def _add_tree(
    ensemble: Ensemble,
    tree: Any,
    number: int,
    weight: float = 1.0,
    target: int = 0,
    counts: bool = False,
) -> None:
    add = import_skl2onnx(".common.tree_ensemble").add_tree_to_attribute_pairs
    add(ensemble.attributes, False, tree, number, weight, target, counts)
    # skl2onnx sends every gap to the right.
    if hasattr(tree, "missing_go_to_left"):
        tracks = ensemble.attributes["nodes_missing_value_tracks_true"]
        tracks[-tree.node_count :] = (tree.missing_go_to_left * (tree.children_left > 0)).tolist()


def _classes(model: Any) -> list[Any]:
    classes = getattr(model, "classes_", np.array([]))
    if not isinstance(classes, np.ndarray):
        raise Stays("it gives several labels")
    return list(classes.tolist())


def _link_of(classes: list[Any]) -> str:
    return "softmax" if len(classes) > 2 else "sigmoid" if classes else "identity"


# By the start of a class's name, which ends in Classifier or Regressor.
READERS: dict[str, Callable[[Any], Ensemble]] = {
    "DecisionTree": _of_forest,
    "ExtraTree": _of_forest,
    "ExtraTrees": _of_forest,
    "RandomForest": _of_forest,
    "GradientBoosting": _of_gradient_boosting,
    "HistGradientBoosting": _of_histograms,
}
