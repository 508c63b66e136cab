"""Lists the runtimes, and chooses one for a version from the names of its files alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from batchline.core.config import runtime_options
from batchline.core.config.gguf_files import gguf_models
from batchline.core.config.options import Options, parse_options
from batchline.core.config.remote_options import RemoteOptions
from batchline.core.config.version_config import VersionConfig
from batchline.core.errors import InvalidConfig

Finder = Callable[[Sequence[str]], list[str]]

_PICKLES = ("*.joblib", "*.pkl", "*.pickle")


@dataclass(frozen=True)
class RuntimeKind:
    """Describes a runtime to the registry, which never imports it."""

    # The module under `workers.runtimes` whose `RUNTIME` is the class. A pipeline has none.
    module: str
    options: type[Options]
    # Among a version's files, those that each hold a whole model of this kind.
    find_models: Finder
    # Among a version's files, those that can run code when this runtime loads them.
    find_code: Finder = lambda _: []

    def is_code(self, files: Sequence[str]) -> bool:
        return bool(self.find_code(files))


def _named(*patterns: str) -> Finder:
    return lambda files: [
        file for file in files if any(map(PurePosixPath(file.lower()).match, patterns))
    ]


def _model_py(files: Sequence[str]) -> list[str]:
    return [file for file in files if file == "model.py"]


def _all_but_skops(files: Sequence[str]) -> list[str]:
    return [file for file in files if not file.lower().endswith(".skops")]


def _lone_yaml(files: Sequence[str]) -> list[str]:
    return _named("*.yaml", "*.yml")(files) if len(files) == 1 else []


def _transformers(files: Sequence[str]) -> list[str]:
    weighted = {PurePosixPath(file).parent for file in _named("*.safetensors")(files)}
    found = [f for f in _named("config.json")(files) if PurePosixPath(f).parent in weighted]
    # The folders below a model hold its parts, such as a dense layer.
    return ["config.json"] if "config.json" in found else found


RUNTIME_KINDS: dict[str, RuntimeKind] = {
    "python": RuntimeKind("python", Options, _model_py, list),
    "onnx": RuntimeKind("onnx.runtime", runtime_options.OnnxOptions, _named("*.onnx")),
    "pytorch": RuntimeKind(
        "pytorch.runtime",
        runtime_options.TorchOptions,
        _named("*.pt2", "*.pt", "*.pth", "*.torchscript"),
        list,
    ),
    "tensorflow": RuntimeKind(
        "tensorflow.runtime",
        runtime_options.TensorflowOptions,
        _named("saved_model.pb"),
        list,
    ),
    "sklearn": RuntimeKind(
        "tabular.sklearn",
        runtime_options.SklearnOptions,
        _named("*.skops", *_PICKLES),
        _all_but_skops,
    ),
    "xgboost": RuntimeKind(
        "tabular.xgboost",
        runtime_options.XgboostOptions,
        _named("*.ubj", "*.xgb", "*.bst"),
    ),
    "lightgbm": RuntimeKind("tabular.lightgbm", runtime_options.LightgbmOptions, _named("*.lgb")),
    "catboost": RuntimeKind("tabular.catboost", runtime_options.CatboostOptions, _named("*.cbm")),
    "onnx-table": RuntimeKind(
        "tabular.converted.runtime", runtime_options.FileOptions, lambda _: []
    ),
    "mlflow": RuntimeKind("mlflow", runtime_options.FileOptions, lambda _: [], list),
    "transformers": RuntimeKind(
        "transformers.runtime",
        runtime_options.TransformersOptions,
        _transformers,
    ),
    "gguf": RuntimeKind("gguf.runtime", runtime_options.GgufOptions, gguf_models),
    "remote": RuntimeKind("remote.runtime", RemoteOptions, lambda _: []),
    "pipeline": RuntimeKind("", runtime_options.FileOptions, _lone_yaml),
}


def choose_runtime(config: VersionConfig, files: Sequence[str]) -> str:
    """Return the runtime that the config names or the files imply, and check its options."""
    return choose_model(config, files)[0]


def runs_code(config: VersionConfig, files: Sequence[str]) -> bool:
    """Return whether loading the model can run code, in which case it needs trust."""
    runtime, model = choose_model(config, files)
    return RUNTIME_KINDS[runtime].is_code([model])


def choose_model(
    config: VersionConfig, files: Sequence[str], recognised: Sequence[tuple[str, str]] = ()
) -> tuple[str, str]:
    """Return the runtime and the one file that it loads.

    `recognised` holds further such pairs that the caller has found. Raise InvalidConfig if there is
    no model, or more than one.
    """
    if config.runtime is not None and config.runtime not in RUNTIME_KINDS:
        known = ", ".join(RUNTIME_KINDS)
        raise InvalidConfig(f"unknown runtime {config.runtime!r}; expected {known}", "runtime")
    found = [
        (name, model)
        for name in ([config.runtime] if config.runtime else RUNTIME_KINDS)
        for model in RUNTIME_KINDS[name].find_models(files)
    ]
    found += [pair for pair in recognised if config.runtime in (None, pair[0])]
    chosen = config.runtime_options.get("file")
    if chosen is None:
        # GGUF files beside another model are copies of it.
        found = [pair for pair in found if pair[0] != "gguf"] or found
    if config.runtime == "remote":
        # The model is elsewhere, and any files are its translator's.
        found = [("remote", "")]
    elif found[:1] == [("python", "model.py")] and (chosen is None or config.runtime):
        # The other files are model.py's to load.
        found = found[:1]
    elif chosen is not None:
        if chosen not in files:
            problem = f"no file {chosen!r} among: {_listed(files)}"
            raise InvalidConfig(problem, "runtime_options.file")
        # With the runtime and the file both named, the file's suffix does not matter.
        named = [(config.runtime, chosen)] if config.runtime else []
        found = named or [pair for pair in found if pair[1] == chosen]
    elif any(name == "transformers" for name, _ in found):
        # A Trainer leaves its optimizer and its random state beside the weights.
        found = [pair for pair in found if not pair[1].endswith((".pt", ".pth"))]
    if not found:
        kind = f"{config.runtime} " if config.runtime else ""
        raise InvalidConfig(
            f"found no {kind}model among: {_listed(files)}; give a model such as model.onnx "
            "or, for a file with an unusual name, set runtime and runtime_options.file"
        )
    if len(found) > 1:
        raise InvalidConfig(
            f"found several models: {_listed([model for _, model in found])}; register one of "
            "them, or name it in runtime_options.file"
        )
    parse_options(config.runtime_options, RUNTIME_KINDS[found[0][0]].options, "runtime_options")
    return found[0]


def _listed(files: Sequence[str]) -> str:
    more = f" and {len(files) - 30} more" if len(files) > 30 else ""
    return ", ".join(files[:30]) + more or "no files"
