"""Reads the steps that sentence-transformers adds to a model: pooling, dense and normalising."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors.numpy import load_file

from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidConfig
from batchline.translators.files import find_file, inside, read_json
from batchline.translators.text.sentence_files import read_settings, unsupported

FILE = "modules.json"
_SENTENCE, _TOKENS = "sentence_embedding", "token_embeddings"
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "last"}


@dataclass(frozen=True)
class Dense:
    """A linear layer, which applies to one vector or to each token's vector."""

    weight: Array
    bias: Array
    tanh: bool
    residual: bool
    # Brings the residual to the output's width, where the input has another.
    projection: Array | None

    def __call__(self, values: Array) -> Array:
        result: Array = _linear(self.weight, values) + self.bias
        if self.tanh:
            result = np.tanh(result)
        if self.residual:
            result += values if self.projection is None else _linear(self.projection, values)
        return result


def _linear(weight: Array, values: Array) -> Array:
    # For one vector, the threads of a matrix product would only compete with the model's.
    result: Array = np.einsum("ij,j->i", weight, values) if values.ndim == 1 else values @ weight.T
    return result


def normalized(values: Array) -> Array:
    """Scale each vector to length 1."""
    result: Array = values / np.maximum(np.sqrt(np.square(values).sum(-1, keepdims=True)), 1e-12)
    return result


@dataclass
class SentenceModules:
    """The steps that turn a model's token vectors into one embedding.

    `pooling` may be a mode that is not supported, which matters only if it is used.
    """

    before_pooling: list[Callable[[Array], Array]] = field(default_factory=list)
    pooling: str | None = None
    pools_prefix: bool = True
    after_pooling: list[Callable[[Array], Array]] = field(default_factory=list)
    # Whether the last step normalises. It is not among `after_pooling`, since an item may opt out.
    normalize: bool = False

    @property
    def width(self) -> int | None:
        """Return the length of the last dense layer's vectors, or None if there is none."""
        steps = self.before_pooling + self.after_pooling
        return next((len(s.weight) for s in reversed(steps) if isinstance(s, Dense)), None)


class Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Pooling(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    # The model's output states these.
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None

    @property
    def mode(self) -> str:
        switches = [key for key in self.__struct_fields__ if key.startswith("pooling_mode_")]
        old = [key.removeprefix("pooling_mode_") for key in switches if getattr(self, key)]
        modes = self.pooling_mode or old or "mean"
        return "+".join(
            _OLD_MODES.get(m, m) for m in ([modes] if isinstance(modes, str) else modes)
        )


class _ModuleConfig(msgspec.Struct):
    module_input_name: str = _SENTENCE
    module_output_name: str | None = None


class _DenseConfig(_ModuleConfig):
    activation_function: str = "Tanh"
    use_residual: bool = False
    # The weights state these.
    in_features: Any = None
    out_features: Any = None
    bias: Any = None


def list_modules(folder: Path, strict: bool = False) -> list[Module]:
    """Return the entries of modules.json. With `strict`, refuse a class from another library."""
    modules = read_json(find_file(folder, FILE), list[Module], [])
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise InvalidConfig(f"{module.path!r:.200} is not among the version's files", FILE)
        if strict and not module.type.startswith("sentence_transformers."):
            raise unsupported(f"the step {module.type}", FILE)
    return modules


def check_no_steps(folder: Path) -> None:
    """Refuse a model whose scores the library would pass through further steps."""
    for module in list_modules(folder):
        if module.kind not in ("Transformer", "Dropout"):
            raise unsupported(f"the step {module.type}", FILE)


def read_sentence_modules(folder: Path, strict: bool = False) -> SentenceModules:
    """Load the steps in modules.json. With `strict`, refuse an unknown key in a step's config."""
    found = SentenceModules()
    file = find_file(folder, FILE)
    if file is None:
        return found
    for module in list_modules(folder):
        place = f"{module.path or '.'}/config.json"
        if module.kind == "Pooling" and found.pooling is None:
            saved = read_settings(inside(file.parent, place, FILE), _Pooling, strict, place)
            found.pooling, found.pools_prefix = saved.mode, saved.include_prompt
        elif module.kind == "Dense":
            dense = read_settings(inside(file.parent, place, FILE), _DenseConfig, strict, place)
            _add(found, _dense(file.parent, module.path, dense), dense, place)
        elif module.kind == "Normalize":
            # Most releases save no config for this step.
            has_config = module.path and (file.parent / place).is_file()
            config = inside(file.parent, place, FILE) if has_config else None
            _add(found, normalized, read_settings(config, _ModuleConfig, strict, place), place)
        elif module.kind not in ("Transformer", "Dropout"):
            raise unsupported(f"the step {module.type}", FILE)
    if found.after_pooling[-1:] == [normalized]:
        found.normalize = True
        found.after_pooling.pop()
    return found


def _add(
    found: SentenceModules, step: Callable[[Array], Array], saved: _ModuleConfig, place: str
) -> None:
    source = saved.module_input_name
    if source not in (_SENTENCE, _TOKENS):
        raise unsupported(f"the module_input_name {source}", place)
    if saved.module_output_name not in (None, source):
        raise unsupported(f"the module_output_name {saved.module_output_name}", place)
    if source == _SENTENCE:
        found.after_pooling.append(step)
    elif found.pooling is None:
        # Once they are pooled, what happens to the tokens changes nothing.
        found.before_pooling.append(step)


def _dense(root: Path, path: str, saved: _DenseConfig) -> Dense:
    activation = saved.activation_function.rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise unsupported(saved.activation_function, f"{path}/config.json")
    file = inside(root, f"{path}/model.safetensors", FILE)
    weights = {name: array.astype(np.float32) for name, array in load_file(file).items()}
    weight = weights.pop("linear.weight", None)
    bias = weights.pop("linear.bias", np.zeros(1, np.float32))
    projection = weights.pop("residual.weight", None)
    if weight is None or weights:
        raise InvalidConfig("expected one linear layer", f"{path}/model.safetensors")
    return Dense(weight, bias, activation == "Tanh", saved.use_residual, projection)
