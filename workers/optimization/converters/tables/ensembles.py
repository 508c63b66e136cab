"""Builds the ONNX graph of a model of trees, keeping each number in its library's precision.

The libraries' converters list a model's nodes as the attributes of ONNX's TreeEnsembleRegressor,
and then round them to FP32. An `Ensemble` holds those lists from before the rounding.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from batchline.core.data.tensors import Array
from workers.optimization.converters.tables.samples import Stays, is_wide
from workers.runtimes.tabular.converted.estimators import TreeEstimator

# The mode of a node that takes its true branch for some categories. Its value is their place in
# `Ensemble.sets`.
IN_SET = "IN_SET"
# FP32 holds every whole number up to this.
_MOST_WHOLE = 2**24
# Protobuf holds 2 GB, and a node takes some 60 bytes.
_MOST_NODES = 2**24
_NODE_KEYS = (
    "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids", "missing_value_tracks_true",
)  # fmt: skip


@dataclass
class Ensemble:
    """A model's trees, and how their sum becomes its outputs."""

    attributes: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    sets: list[list[Any]] = field(default_factory=list)
    # What each score starts from. There is one for each of the attributes' targets.
    base: Any = (0.0,)
    # Whether the library rounds a row to FP32 before comparing it, and whether it sums in FP32.
    compares_single: bool = False
    sums_single: bool = False
    # The other fields of its `TreeEstimator`.
    settings: dict[str, Any] = field(default_factory=dict)

    def thresholds(self) -> dict[int, Array]:
        """Return the thresholds that each column is compared with."""
        found = defaultdict(set)
        columns = (self.attributes[f"nodes_{key}"] for key in ("modes", "featureids", "values"))
        for mode, feature, value in zip(*columns, strict=True):
            if mode not in ("LEAF", IN_SET):
                found[int(feature)].add(float(value))
        return {feature: np.array(sorted(values)) for feature, values in found.items()}

    def estimator(self, data: Any) -> TreeEstimator:
        """Return the step that runs these trees on data like this."""
        nodes, coded = self._nodes()
        if len(nodes["values"]) > _MOST_NODES:
            raise Stays(f"it has over {_MOST_NODES:,} nodes")
        trees = int(nodes["treeids"].max()) + 1
        settings: dict[str, Any] = {**self.settings, "coded": coded, "trees": trees}
        if is_wide(data):
            used, nodes["featureids"] = np.unique(nodes["featureids"], return_inverse=True)
            settings |= {"positions": used.tolist(), "coded": np.searchsorted(used, coded).tolist()}
        targets = self._targets()
        whole = (targets["weights"] % 1 == 0).all() and "divisor" in settings
        small = np.abs(targets["weights"]).max() * trees < _MOST_WHOLE
        width = len(self.base)
        if not (self.sums_single or (whole and small)):
            targets, table = _as_leaf_numbers(targets, width // settings.get("groups", 1))
            settings |= {"leaves": table.astype("<f8").tobytes(), "leaf_width": table.shape[1]}
            width = trees
        return TreeEstimator(graph=self._graph(nodes, targets, width), **settings)

    def _nodes(self) -> tuple[dict[str, Array], list[int]]:
        """Return the nodes, each set as a chain of tests for equality, and the sets' columns."""
        nodes = {key: np.array(self.attributes[f"nodes_{key}"], np.int64) for key in _NODE_KEYS}
        nodes["values"] = np.array(self.attributes["nodes_values"], np.float64)
        nodes["modes"] = np.array(self.attributes["nodes_modes"], object)
        chained = np.flatnonzero(nodes["modes"] == IN_SET)
        coded = sorted(set(nodes["featureids"][chained].tolist()))
        # No code is half a number, so an empty set becomes a test that fails.
        sets = [self.sets[int(nodes["values"][at])] or [0.5] for at in chained]
        counts = np.ones(len(nodes["values"]), np.int64)
        counts[chained] = list(map(len, sets))
        starts, free = np.cumsum(counts) - counts, int(nodes["nodeids"].max()) + 1
        nodes = {key: np.repeat(values, counts) for key, values in nodes.items()}
        for start, members in zip(starts[chained].tolist(), sets, strict=True):
            end = start + len(members)
            nodes["modes"][start:end], nodes["values"][start:end] = "BRANCH_EQ", members
            added = np.arange(free, free + len(members) - 1)
            nodes["nodeids"][start + 1 : end] = nodes["falsenodeids"][start : end - 1] = added
            free += len(added)
        return nodes, coded

    def _targets(self) -> dict[str, Array]:
        """Return the leaves' weights. The base joins those of each score's first tree."""
        keys = ("treeids", "nodeids", "ids")
        targets = {key: np.array(self.attributes[f"target_{key}"], np.int64) for key in keys}
        dtype = np.float32 if self.sums_single else np.float64
        weights = targets["weights"] = np.array(self.attributes["target_weights"], dtype)
        for target, base in enumerate(np.array(self.base, dtype)):
            own = targets["ids"] == target
            weights[own & (targets["treeids"] == targets["treeids"][own].min())] += base
        return targets

    def _graph(self, nodes: dict[str, Array], targets: dict[str, Array], width: int) -> bytes:
        thresholds, weights = nodes.pop("values"), targets.pop("weights")
        dtype = np.float32 if self.compares_single else np.float64
        if self.compares_single:
            # A number in FP32 is at most a threshold just if it is at most this one.
            with np.errstate(over="ignore"):
                nearest = thresholds.astype(np.float32)
            below = np.nextafter(nearest, np.float32(-np.inf))
            thresholds = np.where(nearest > thresholds, below, nearest)
        trees = helper.make_node(
            "TreeEnsembleRegressor",
            ["rounded" if self.compares_single else "X"],
            ["Y"],
            domain="ai.onnx.ml",
            n_targets=width,
            nodes_values_as_tensor=numpy_helper.from_array(thresholds.astype(dtype)),
            target_weights_as_tensor=numpy_helper.from_array(weights.astype(dtype)),
            **{f"nodes_{key}": values.tolist() for key, values in nodes.items()},
            **{f"target_{key}": values.tolist() for key, values in targets.items()},
        )
        cast = helper.make_node("Cast", ["X"], ["rounded"], to=TensorProto.FLOAT)
        graph = helper.make_graph(
            [cast, trees] if self.compares_single else [trees],
            "trees",
            [helper.make_tensor_value_info("X", TensorProto.DOUBLE, [None, None])],
            [helper.make_tensor_value_info("Y", TensorProto.FLOAT, [None, width])],
        )
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
        return bytes(
            helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
        )


def _as_leaf_numbers(targets: dict[str, Array], width: int) -> tuple[dict[str, Array], Array]:
    """Return targets by which each tree gives its leaf's number, and the leaves' weights."""
    places = targets["treeids"] * (targets["nodeids"].max() + 1) + targets["nodeids"]
    _, first, leaves = np.unique(places, return_index=True, return_inverse=True)
    table = np.zeros((len(first), width))
    table[leaves, targets["ids"] % width] = targets["weights"]
    trees, nodes = targets["treeids"][first], targets["nodeids"][first]
    return {
        "treeids": trees,
        "nodeids": nodes,
        "ids": trees,
        "weights": np.arange(len(first)),
    }, table
