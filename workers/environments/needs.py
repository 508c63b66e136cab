"""Lists what an environment must hold beyond what a version asks for.

That is the packages that batchline's own code imports in a model's process, and the limits that old
releases of frameworks fail to state. `tests/workers/runtimes/test_old_releases.py` tries both.
"""

from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version as Release

from batchline.core.config.requirements import TRANSFORMERS_RELEASES, VARIANTS
from batchline.core.config.version_config import RAW, VersionConfig

# `pip freeze` lists these. A model's process gets batchline from the worker, and a package of that
# name on an index may be a stranger's. The rest exist only for Windows, or on no index.
NEVER_INSTALLED = ("batchline", "pkg-resources", "pypiwin32", "pywin32", "pywinpty")

_BASE = ("numpy>=1.26,<3", "msgspec>=0.19", "ml-dtypes>=0.2,<0.7")
_IMAGES = ("pillow>=10.1",)
_TEXTS = ("tokenizers>=0.15.1,<1", "safetensors>=0.4")
_PANDAS = "pandas>=1.5"

_RUNTIMES = {
    "onnx": ("onnxruntime>=1.16", "onnx>=1.15"),
    "onnx-table": ("onnxruntime>=1.21",),
    "pytorch": ("torch>=2.1",),
    "tensorflow": ("tensorflow>=2.15",),
    "sklearn": ("scikit-learn>=1.0.2", _PANDAS),
    "xgboost": ("xgboost>=1.7",),
    "lightgbm": ("lightgbm>=3.3",),
    "catboost": ("catboost>=1.2",),
    "mlflow": ("mlflow-skinny>=2.6", _PANDAS),
    # It alone suggests a translator at inspection, so it needs what any of them does.
    "transformers": (*TRANSFORMERS_RELEASES, "llguidance>=1.8,<2", *_IMAGES, *_TEXTS),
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
# A package, the first release that does without the limit, and the limit.
_CEILINGS = (
    ("scikit-learn", "1.4.2", "numpy<2"),
    ("pandas", "2.2.2", "numpy<2"),
    ("pyarrow", "16", "numpy<2"),
    ("xgboost", "2.1", "numpy<2"),
    ("lightgbm", "4.4", "numpy<2"),
    ("catboost", "1.2.8", "numpy<2"),
    ("onnx", "1.17", "numpy<2"),
    ("onnxruntime", "1.19", "numpy<2"),
    ("torch", "2.3", "numpy<2"),
    ("xgboost", "2.1.4", "scikit-learn<1.6"),
    ("lightgbm", "4.6", "scikit-learn<1.6"),
    ("mlflow-skinny", "2.16", "setuptools<81"),
)


def needs(config: VersionConfig, runtime: str, model: str) -> list[str]:
    """Return the requirements without which batchline cannot run a version in an environment.

    `runtime` and `model` are what `choose_model` gives. A framework goes by its usual name, for
    which another build such as `onnxruntime-gpu` may stand in.
    """
    translator = _TRANSLATORS.get((config.translator or RAW).name, ())
    reader = ("skops>=0.9",) if runtime == "sklearn" and model.lower().endswith(".skops") else ()
    converted = _RUNTIMES["onnx-table"] if config.runtime_options.get("converted") else ()
    own = _RUNTIMES.get(runtime, ())
    return list(dict.fromkeys((*_BASE, *own, *reader, *converted, *translator)))


def ceilings(pins: Iterable[str]) -> list[str]:
    """Return the requirements to add, so that the old releases among resolved `pins` will run.

    A release that was built for numpy 1, for one, does not say that it fails with numpy 2.
    """
    releases = {}
    for pin in map(Requirement, pins):
        name: str = canonicalize_name(pin.name)
        for exact in pin.specifier:
            releases[VARIANTS.get(name, name)] = Release(exact.version)
    limits = {
        limit
        for name, fixed, limit in _CEILINGS
        if name in releases and releases[name] < Release(fixed)
    }
    # A limit adds no package, except that MLflow imported `pkg_resources` without requiring it.
    return sorted(limit for limit in limits if Requirement(limit).name in {*releases, "setuptools"})
