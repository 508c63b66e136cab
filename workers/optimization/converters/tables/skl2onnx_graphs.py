"""Has skl2onnx convert one step, as a graph that takes a matrix in FP64."""

from importlib import import_module
from types import ModuleType
from typing import Any

from onnx import TensorProto, helper

from workers.optimization.converters.tables.samples import Stays

# ONNX Runtime 1.21 reads these.
_OPSETS = {"": 18, "ai.onnx.ml": 3}
_IR_VERSION = 8
# Their output jumps at some values, which a sample would rarely hit.
_AT_EDGES = ("Binarizer", "KBinsDiscretizer", "QuantileTransformer")
# The operators whose numbers skl2onnx stores in FP32, whatever their input.
_IN_FP32 = ("TreeEnsemble", "SVM")


def import_skl2onnx(module: str = "") -> ModuleType:
    """Import skl2onnx, or one of its modules."""
    linear = import_module("sklearn.linear_model")
    # It imports these two at once, and scikit-learn 1.10 has removed them.
    for name in ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor"):
        if not hasattr(linear, name):
            setattr(linear, name, type(name, (), {}))
    try:
        return import_module(f"skl2onnx{module}")
    except ImportError as error:
        raise Stays("skl2onnx does not work with this release of scikit-learn") from error


def graph_of(step: Any, width: int, single: bool, lossy: bool = False) -> bytes:
    """Return the step as a graph, which computes in FP32 if `single`."""
    skl2onnx, types = import_skl2onnx(), import_skl2onnx(".common.data_types")
    kind = types.FloatTensorType if single else types.DoubleTensorType
    name, options = type(step).__name__, _options(step)
    if not lossy and (name in _AT_EDGES or getattr(step, "binarize", None)):
        raise Stays("skl2onnx would treat a value on one of its edges differently")
    try:
        model = skl2onnx.convert_sklearn(
            step,
            initial_types=[("rounded" if single else "X", kind([None, width]))],
            options={id(step): options} if options else None,
            target_opset=_OPSETS,
        )
    except Exception as error:
        raise Stays("skl2onnx cannot convert it") from error
    if not lossy and any(node.op_type.startswith(_IN_FP32) for node in model.graph.node):
        raise Stays("skl2onnx would round its numbers to FP32")
    if single:
        model.graph.node.insert(
            0, helper.make_node("Cast", ["X"], ["rounded"], to=TensorProto.FLOAT)
        )
        model.graph.input[0].name = "X"
        model.graph.input[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    model.ir_version = min(model.ir_version, _IR_VERSION)
    return bytes(model.SerializeToString())


def _options(step: Any) -> dict[str, Any]:
    name = type(step).__name__
    if name in ("StandardScaler", "RobustScaler", "MaxAbsScaler"):
        # By default it multiplies by the reciprocal, which rounds differently.
        return {"div": "div"}
    if name in ("LinearSVC", "RidgeClassifier", "RidgeClassifierCV"):
        # It has no other scores of theirs in FP64. Only the label is served.
        return {"raw_scores": True}
    return {"zipmap": False} if hasattr(step, "classes_") else {}
