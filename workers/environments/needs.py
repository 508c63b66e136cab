"""Lists the packages that batchline's own code imports in a model's process.

The bounds are those of the table in `docs/reference/runtimes.md`, which the tests run.
"""

from batchline.core.config.version_config import RAW, VersionConfig

_BASE = ("numpy>=1.26,<3", "msgspec>=0.19", "ml-dtypes>=0.2,<0.7")
_IMAGES = ("pillow>=10.1",)
_TEXTS = ("tokenizers>=0.15.1", "safetensors>=0.4")
_PANDAS = "pandas>=1.5"

_RUNTIMES = {
    "onnx": ("onnxruntime>=1.16", "onnx>=1.15"),
    "pytorch": ("torch>=2.1",),
    "tensorflow": ("tensorflow>=2.15",),
    "sklearn": ("scikit-learn>=1.0.2", _PANDAS),
    "xgboost": ("xgboost>=1.7",),
    "lightgbm": ("lightgbm>=3.3",),
    "mlflow": ("mlflow-skinny>=2.6", _PANDAS),
    # It alone suggests a translator at inspection, so it needs what any of them does.
    "transformers": ("transformers>=5.27,<6", "torch>=2.6", *_IMAGES, *_TEXTS),
}
_TRANSLATORS = {
    "image": _IMAGES,
    "image-classification": _IMAGES,
    "object-detection": _IMAGES,
    "text-classification": _TEXTS,
    "text-embedding": _TEXTS,
    "reranking": _TEXTS,
    "token-classification": _TEXTS,
}


def needs(config: VersionConfig, runtime: str, model: str) -> list[str]:
    """Return the requirements without which batchline cannot run a version in an environment.

    `runtime` and `model` are what `choose_model` gives. A framework goes by its usual name, for
    which another build such as `onnxruntime-gpu` may stand in.
    """
    translator = _TRANSLATORS.get((config.translator or RAW).name, ())
    reader = ("skops>=0.9",) if runtime == "sklearn" and model.lower().endswith(".skops") else ()
    return list(dict.fromkeys((*_BASE, *_RUNTIMES.get(runtime, ()), *reader, *translator)))
