"""Converts neural networks. The worker imports this file, and no other here."""

from workers.optimization.interface import ConverterKind

_EXPORTER = ("onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.5")

CONVERTERS = {
    "onnx": ConverterKind(f"{__name__}.from_onnx"),
    "pytorch": ConverterKind(f"{__name__}.from_pytorch", _EXPORTER),
    "transformers": ConverterKind(f"{__name__}.from_transformers", _EXPORTER),
}
