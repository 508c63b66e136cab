"""Reads the trees of XGBoost and LightGBM through onnxmltools, and CatBoost's from its export."""

import json
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from batchline.core.data.estimators import catboost_loss
from workers.optimization.converters.tables.ensembles import IN_SET, Ensemble
from workers.optimization.converters.tables.samples import Stays

# By the objective. Any other gives the sum itself.
_XGBOOST_LINKS = {
    "binary:logistic": "sigmoid",
    "reg:logistic": "sigmoid",
    "multi:softprob": "softmax",
    "multi:softmax": "softmax",
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), "exp"),
    **dict.fromkeys(("survival:cox", "survival:aft"), "exp"),
}
_LIGHTGBM_LINKS = {
    "multiclass": "softmax",
    **dict.fromkeys(("binary", "multiclassova", "cross_entropy"), "sigmoid"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
}
_CATBOOST_LINKS = {
    "MultiClass": "softmax",
    **dict.fromkeys(("Logloss", "CrossEntropy", "MultiClassOneVsAll"), "sigmoid"),
    **dict.fromkeys(("Poisson", "Tweedie"), "exp"),
}
# LightGBM reads a number of at most this size as zero.
_LIGHTGBM_ZERO = float(np.float32(1e-35))


def of_xgboost(booster: Any, rounds: int, missing: float) -> Ensemble:
    """Read the trees of a booster's first `rounds`, or of all if that is 0."""
    if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
        raise Stays("it is linear")
    booster = booster[:rounds] if rounds else booster.copy()
    learner = json.loads(booster.save_raw("json"))["learner"]
    sizes, model = learner["learner_model_param"], learner["gradient_booster"]
    forest = model.get("gbtree", model)["model"]
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in forest["trees"]):
        raise Stays("its leaves hold several outputs")
    link = _XGBOOST_LINKS.get(learner["objective"]["name"], "identity")
    width = max(int(sizes["num_class"]), int(sizes.get("num_target", 1)))
    base = np.resize(np.array(sizes["base_score"].strip("[]").split(","), np.float32), width)
    if link in ("sigmoid", "exp"):
        base = np.log(base) if link == "exp" else -np.log(1 / base - 1)
    settings = {
        "link": link,
        "rounding": "floor",
        "missing": missing if missing == missing else None,
    }
    ensemble = Ensemble(base=base, compares_single=True, sums_single=True, settings=settings)
    # The dump names columns that have names, and rounds the thresholds of integers.
    booster.feature_names = None
    if kinds := booster.feature_types:
        booster.feature_types = ["c" if kind == "c" else "float" for kind in kinds]
    trees = [json.loads(tree) for tree in booster.get_dump(dump_format="json")]
    for node in _splits(trees, lambda node: node.get("children")):
        if isinstance(condition := node["split_condition"], list):
            node |= {"decision_type": IN_SET, "split_condition": len(ensemble.sets)}
            ensemble.sets.append(condition)
        else:
            node |= {"decision_type": "BRANCH_LT", "split_condition": np.float32(condition)}
    converter = import_module("onnxmltools.convert.xgboost.operator_converters.XGBoost")
    weights = model.get("weight_drop") or [1] * len(trees)
    converter.XGBConverter.fill_tree_attributes(trees, ensemble.attributes, weights, False)
    owners = ensemble.attributes["target_treeids"]
    ensemble.attributes["target_ids"] = [forest["tree_info"][tree] for tree in owners]
    return ensemble


def of_lightgbm(booster: Any) -> Ensemble:
    """Read a booster's trees, up to its best round."""
    model, text = booster.dump_model(), booster.model_to_string()
    if "\nis_linear=1" in text:
        raise Stays("its leaves are linear")
    objective, *details = (model.get("objective") or "custom").split()
    groups, trees = model["num_tree_per_iteration"], model["tree_info"]
    slope = next((float(d[8:]) for d in details if d.startswith("sigmoid:")), 1)
    divisor = (len(trees) // groups if model.get("average_output") else 1) / slope
    settings = {"link": _LIGHTGBM_LINKS.get(objective, "identity"), "groups": groups}
    ensemble = Ensemble(base=np.zeros(groups), settings=settings)
    if divisor != 1:
        settings["divisor"] = divisor
    converter = import_module("onnxmltools.convert.lightgbm.operator_converters.LightGbm")
    # The dump has 1e300 for a threshold of infinity.
    thresholds = re.findall(r"^threshold=(.*)$", text, re.MULTILINE)
    for number, (tree, exact) in enumerate(zip(trees, thresholds, strict=True)):
        root, values = tree["tree_structure"], exact.split()
        for node in _splits([root], _lightgbm_children):
            _correct_lightgbm(node, float(values[node["split_index"]]), ensemble.sets)
        converter._parse_tree_structure(number, number % groups, 1.0, root, ensemble.attributes)
    attributes = ensemble.attributes
    attributes["nodes_modes"] = [
        IN_SET if m == "BRANCH_EQ" else m for m in attributes["nodes_modes"]
    ]
    for key in ("treeids", "nodeids", "ids", "weights"):
        attributes[f"target_{key}"] = attributes.pop(f"class_{key}")
    return ensemble


def _correct_lightgbm(node: dict[str, Any], threshold: float, sets: list[list[int]]) -> None:
    """Rewrite a split so that onnxmltools reads it as LightGBM does."""
    if node["decision_type"] == "==":
        sets.append([int(code) for code in str(node["threshold"]).split("||")])
        node |= {"threshold": len(sets) - 1, "default_left": False}
    elif node["missing_type"] == "Zero":
        raise Stays("it takes zero for a gap")
    else:
        if threshold == -_LIGHTGBM_ZERO:
            threshold = float(np.nextafter(threshold, -1))
        # Where training had no gaps, one counts as zero.
        left = node["default_left"] if node["missing_type"] == "NaN" else threshold >= 0
        node |= {"threshold": threshold, "default_left": left}
    node["missing_type"] = "NaN"


def _lightgbm_children(node: dict[str, Any]) -> list[Any]:
    return [node[side] for side in ("left_child", "right_child") if side in node]


def _splits(roots: list[Any], children: Any) -> Iterator[dict[str, Any]]:
    """Yield every node of these trees that is no leaf."""
    waiting = list(roots)
    while waiting:
        if below := children(node := waiting.pop()):
            waiting += below
            yield node


def of_catboost(model: Any) -> Ensemble:
    """Read a model's trees from its own export, and their leaves in FP64 from the model."""
    scale, bias = model.get_scale_and_bias()
    base, classes, exported = np.ravel(bias), model.classes_.tolist(), model.copy()
    if classes:
        # The export refuses labels that are booleans or floats, and they are not taken from it.
        metadata = exported.get_metadata()
        numbered = {"class_label_type": "Integer", "class_names": list(range(len(classes)))}
        metadata["class_params"] = json.dumps(json.loads(metadata["class_params"]) | numbered)
    with TemporaryDirectory() as folder:
        try:
            exported.save_model(file := str(Path(folder, "model.onnx")), format="onnx")
        except Exception as error:
            problem = "CatBoost exports only symmetric trees on numbers, with no categories or text"
            raise Stays(problem) from error
        (node,) = (n for n in onnx.load(file).graph.node if n.op_type.startswith("TreeEnsemble"))
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    link = _CATBOOST_LINKS.get(catboost_loss(model), "identity")
    settings = {"link": link, "classes": classes, "picks_by": "score"}
    if float(model.get_metadata().get("binclass_probability_threshold", 0.5)) != 0.5:
        raise Stays("it has a probability threshold of its own")
    ensemble = Ensemble(base=base, compares_single=True, settings=settings)
    attributes = ensemble.attributes
    attributes |= {name: values for name, values in given.items() if name.startswith("nodes_")}
    attributes["nodes_modes"] = [mode.decode() for mode in given["nodes_modes"]]
    # The export lists each tree's leaves in the model's order.
    leaves = np.repeat(np.flatnonzero(np.array(attributes["nodes_modes"]) == "LEAF"), len(base))
    attributes["target_treeids"] = np.array(given["nodes_treeids"])[leaves].tolist()
    attributes["target_nodeids"] = np.array(given["nodes_nodeids"])[leaves].tolist()
    attributes["target_ids"] = (np.arange(len(leaves)) % len(base)).tolist()
    attributes["target_weights"] = (model.get_leaf_values() * scale).tolist()
    return ensemble
