"""The steps that sentence-transformers saves after a model: pooling, dense layers, normalising."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.numpy import load_file

from batchline.core.errors import InvalidConfig
from batchline.core.tensors import Array
from batchline.translators.files import find_file, inside, read_json

_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array
    tanh: bool

    def __call__(self, vector: Array) -> Array:
        # Not a matrix product, whose threads would compete with the model's.
        result: Array = np.einsum("ij,j->i", self.weight, vector) + self.bias
        return np.tanh(result) if self.tanh else result


@dataclass
class SentenceModules:
    """`pooling` may be a mode that is not supported, which matters only if it is used."""

    pooling: str = "mean"
    pools_prefix: bool = True
    dense: list[Dense] = field(default_factory=list)
    normalize: bool = False
    prefix: str = ""


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Prompts(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _DenseConfig(msgspec.Struct):
    activation_function: str = "Tanh"


def read_sentence_modules(folder: Path) -> SentenceModules:
    saved = read_json(find_file(folder, "config_sentence_transformers.json"), _Prompts)
    found = SentenceModules(prefix=saved.prompts.get(saved.default_prompt_name or "") or "")
    file = find_file(folder, "modules.json")
    if file is None:
        return found
    for module in read_json(file, list[_Module]):
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            config = inside(file.parent, f"{module.path or '.'}/config.json", file.name)
            settings = read_json(config, dict[str, Any])
            found.pooling = _pooling(settings)
            found.pools_prefix = settings.get("include_prompt", True)
        elif kind == "Dense" and not found.normalize:
            found.dense.append(_dense(file.parent, module.path))
        elif kind == "Normalize":
            found.normalize = True
        elif kind not in ("Transformer", "Dropout"):
            raise InvalidConfig(f"the step {module.type} is not supported here", file.name)
    return found


def _pooling(settings: dict[str, Any]) -> str:
    old = [key.removeprefix("pooling_mode_") for key, on in settings.items() if on is True]
    old = [mode for mode in old if f"pooling_mode_{mode}" in settings]
    modes = settings.get("pooling_mode") or old or "mean"
    listed = modes if isinstance(modes, list) else [modes]
    return "+".join(_OLD_MODES.get(str(mode), str(mode)) for mode in listed)


def _dense(root: Path, path: str) -> Dense:
    config = read_json(inside(root, f"{path}/config.json", "modules.json"), _DenseConfig)
    if not config.activation_function.endswith(("Tanh", "Identity")):
        raise InvalidConfig(f"{config.activation_function} is not supported", f"{path}/config.json")
    weights = load_file(inside(root, f"{path}/model.safetensors", "modules.json"))
    if "linear.weight" not in weights or set(weights) - {"linear.weight", "linear.bias"}:
        raise InvalidConfig("expected one linear layer", f"{path}/model.safetensors")
    bias = weights.get("linear.bias", np.zeros(1)).astype(np.float32)
    tanh = config.activation_function.endswith("Tanh")
    return Dense(weights["linear.weight"].astype(np.float32), bias, tanh)
