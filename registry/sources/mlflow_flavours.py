"""Chooses the runtime that serves an MLflow flavour.

Each key of a flavour is honoured, known to be harmless, or refused.
"""

from collections.abc import Collection, Mapping
from typing import Any

from batchline.codecs.files.source_files import Files
from batchline.core.errors import InvalidConfig
from registry.sources.files import below

MARKER = "MLmodel"

Flavours = Mapping[str, Mapping[str, Any]]

_COMPONENTS = ("tokenizer", "image_processor", "feature_extractor", "processor")
# The keys that name files, or record how and where the model was saved.
_KNOWN = {
    "python_function": {
        "loader_module", "python_version", "env", "data", "model_path", "predict_fn", "config",
        "pickle_module_name", "streamable",
    },
    "sklearn": {"pickled_model", "sklearn_version", "serialization_format", "skops_trusted_types"},
    "xgboost": {"data", "xgb_version", "model_class", "model_format"},
    "lightgbm": {
        "data", "lgb_version", "model_class", "serialization_format", "skops_trusted_types",
    },
    "catboost": {"data", "catboost_version", "model_type", "save_format"},
    "onnx": {"data", "onnx_version", "providers"},
    "pytorch": {"model_data", "pytorch_version"},
    "tensorflow": {"saved_model_dir", "model_type", "signature_def_key", "meta_graph_tags"},
    "sentence_transformers": {
        "sentence_transformers_version", "source_model_name", "pipeline_model_type",
    },
    "transformers": {
        "transformers_version", "task", "inference_task", "instance_type", "framework",
        "torch_dtype", "pipeline_model_type", "source_model_name", "source_model_revision",
        "model_binary", "components",
        *(f"{part}_{fact}" for part in _COMPONENTS for fact in ("type", "name", "revision")),
    },
}  # fmt: skip
# Of a `model_config`: where and in what form MLflow runs the model.
_HARMLESS_CONFIG = {"device", "batch_size", "task"}
# The tasks whose pipelines add no prompt or step to the model, and the `task` to run each with.
_TASKS = {
    "feature-extraction": "text-embedding",
    **dict.fromkeys(
        (
            "text-classification", "sentiment-analysis", "token-classification", "ner",
            "text-generation", "text2text-generation", "image-classification", "object-detection",
        )
    ),
}  # fmt: skip


def choose_flavour(flavours: Flavours, files: Files) -> tuple[str, dict[str, Any]]:
    """Return a runtime and its options: the flavour's own runtime if it has one, or `mlflow`."""
    for name, flavour in flavours.items():
        data = flavour.get("data")
        runtime, file = {
            "sklearn": ("sklearn", flavour.get("pickled_model")),
            "onnx": ("onnx", data),
            "xgboost": ("xgboost", data),
            # LightGBM's scikit-learn classes are saved as any other estimator is.
            "lightgbm": ("lightgbm" if str(data).endswith(".lgb") else "sklearn", data),
            "catboost": ("catboost", data if _is_plain_catboost(flavour) else None),
            "pytorch": ("pytorch", f"{flavour.get('model_data')}/model.pt2"),
            "tensorflow": ("tensorflow", f"{flavour.get('saved_model_dir')}/saved_model.pb"),
        }.get(name, ("", None))
        if isinstance(file, str) and file in files and not _is_wrapped(flavours, name):
            _check_keys(flavours, name)
            key = flavour.get("signature_def_key")
            return runtime, {"file": file} | ({"signature_key": key} if key else {})
    if "python_function" not in flavours:
        problem = f"cannot serve the flavours {', '.join(flavours)}, or their files are missing"
        raise InvalidConfig(problem, MARKER)
    return "mlflow", {"file": MARKER}


def gather_transformers(flavours: Flavours, files: Files) -> tuple[Files, dict[str, Any]]:
    """Return a transformers model's files in Hugging Face's layout, and its `runtime_options`.

    Both are empty if the folder is not a plain transformers model with safetensors weights.
    """
    name = "sentence_transformers" if "sentence_transformers" in flavours else "transformers"
    if name not in flavours or _is_wrapped(flavours, name):
        return {}, {}
    gathered = below(files, "model.sentence_transformer/")
    if name == "transformers":
        for part in _COMPONENTS:
            gathered |= below(files, f"components/{part}/")
        gathered |= below(files, "model/")
    if not any(file.endswith(".safetensors") for file in gathered):
        return {}, {}
    _check_keys(flavours, name)
    for beside in ("peft/", "components/inference_config.txt"):
        if any(file.startswith(beside) for file in files):
            raise not_honoured(beside)
    task = str(flavours[name].get("task", "text-generation"))
    if task not in _TASKS:
        raise not_honoured(f"the task {task[:80]}")
    return gathered, {"task": _TASKS[task]} if _TASKS[task] else {}


def refuse_unknown(settings: Mapping[str, Any], known: Collection[str], place: str = "") -> None:
    """Raise InvalidConfig for the first key that is set and not known."""
    for key, value in settings.items():
        if key not in known and value not in (None, {}, []):
            raise not_honoured(f"{place}{key}"[:200])


def not_honoured(setting: str) -> InvalidConfig:
    remedy = "set runtime: mlflow to run the model through MLflow itself"
    return InvalidConfig(f"cannot honour {setting}; {remedy}", MARKER)


def _is_plain_catboost(flavour: Mapping[str, Any]) -> bool:
    """Return whether it is a .cbm file, and not of the base class, which predicts raw sums."""
    return flavour.get("save_format", "cbm") == "cbm" and flavour.get("model_type") != "CatBoost"


def _is_wrapped(flavours: Flavours, name: str) -> bool:
    """Return whether MLflow would run other code than the flavour's usual prediction."""
    function = flavours.get("python_function", {})
    return (
        bool(function.get("code") or flavours[name].get("code"))
        or function.get("predict_fn", "predict") not in ("predict", "predict_proba")
        or function.get("loader_module", f"mlflow.{name}") != f"mlflow.{name}"
    )


def _check_keys(flavours: Flavours, name: str) -> None:
    function = flavours.get("python_function", {})
    refuse_unknown(flavours[name], {"extra_files", *_KNOWN[name]}, f"{name}.")
    refuse_unknown(function, _KNOWN["python_function"], "python_function.")
    config = function.get("config") or {}
    if not isinstance(config, dict):
        raise not_honoured("model_config")
    # A generated text never repeats its prompt here.
    unrepeated = {"return_full_text"} if config.get("return_full_text") is False else set()
    refuse_unknown(config, _HARMLESS_CONFIG | unrepeated, "model_config.")
