"""Converts scikit-learn's models and boosters. The worker imports this file, and no other here."""

from workers.optimization.interface import ConverterKind

_MODULE = "workers.optimization.converters.tables.converter"
_ONNX = ("onnx>=1.15", "onnxruntime>=1.21")
# Their readers of trees are called directly, and a minor release may change those.
_SKL2ONNX, _ONNXMLTOOLS = "skl2onnx>=1.20,<1.21", "onnxmltools>=1.16,<1.17"

CONVERTERS = {
    "sklearn": ConverterKind(_MODULE, (*_ONNX, _SKL2ONNX, _ONNXMLTOOLS)),
    "xgboost": ConverterKind(_MODULE, (*_ONNX, _ONNXMLTOOLS)),
    "lightgbm": ConverterKind(_MODULE, (*_ONNX, _ONNXMLTOOLS)),
    "catboost": ConverterKind(_MODULE, _ONNX),
}
