"""Reads a Hugging Face folder's config and weights, in such a way that they can only be data.

transformers is never pointed at the folder to load a model. Left to itself it would follow the
files to pickles, adapters, other repositories and kernels that it downloads and runs.
"""

import re
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from batchline.core.config.hub_files import INDEX, ShardIndex, refuse_adapter, weight_files
from batchline.core.errors import InvalidConfig
from batchline.translators.files import read_json

# For whatever of transformers does read a folder: a tokenizer, or an image processor.
LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_IGNORED = re.compile(r"_implementation|^auto_map$|^transformers_weights$|^use_kernels$")
# DETR's checkpoints name a ResNet of timm, which needs torchvision. transformers has the same
# network under other names: its layer type, its stages' depths, and their widths.
_TIMM_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2], [64, 128, 256, 512]),
    "resnet34": ("basic", [3, 4, 6, 3], [64, 128, 256, 512]),
    "resnet50": ("bottleneck", [3, 4, 6, 3], [256, 512, 1024, 2048]),
    "resnet101": ("bottleneck", [3, 4, 23, 3], [256, 512, 1024, 2048]),
}
_TIMM_WEIGHT = re.compile(
    r"(.*\.backbone\.(?:conv_encoder\.)?model)\.(?:layer(\d)\.(\d+)\.)?"
    r"(conv\d|bn\d|downsample\.\d)\.(\w+)"
)


def read_config(file: Path) -> Any:
    data = _only_data(read_json(file, dict[str, Any]))
    kind = data.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InvalidConfig(
            f"transformers {transformers.__version__} has no model_type {kind!r}, and a "
            "repository's own code is never run; upgrade transformers, export the model to ONNX, "
            "or register it as a python version",
            file.name,
        )
    return transformers.CONFIG_MAPPING[kind].from_dict(data)


def find_weights(folder: Path) -> list[Path]:
    """Return the files that transformers would load. Refuse a folder where it would load more."""
    present = {file.name for file in folder.iterdir()}
    refuse_adapter(present)
    names = weight_files(present, lambda: read_json(folder / INDEX, ShardIndex).weight_map.values())
    chosen = read_json(folder / "config.json", dict[str, Any]).get("transformers_weights")
    if chosen and [chosen] != names and (chosen != INDEX or "model.safetensors" in names):
        raise InvalidConfig(
            f"transformers_weights names {chosen!r:.200}, which is not read here; remove the key, "
            "and save the weights as model.safetensors",
            "config.json",
        )
    return [folder / name for name in names]


def read_weights(folder: Path) -> dict[str, Any]:
    files = find_weights(folder)
    weights: dict[str, Any] = {}
    for file in files:
        try:
            part = load_file(file)
        except SafetensorError as error:
            raise InvalidConfig(
                f"not a whole safetensors file ({error}); a Git LFS pointer needs `git lfs pull`",
                file.name,
            ) from error
        if part.keys() & weights.keys():
            names = ", ".join(file.name for file in files)
            raise InvalidConfig(f"found several copies of the weights, keep one: {names}")
        weights |= part
    return {_without_timm(name): weight for name, weight in weights.items()}


def _only_data(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("quantization_config"):
        raise InvalidConfig("quantization_config is not supported", "config.json")
    data = {
        key: _only_data(value) if isinstance(value, dict) and key != "label2id" else value
        for key, value in config.items()
        if not _IGNORED.search(key)
    }
    inner = data.get("backbone_config") or {}
    if inner.get("model_type") == "timm_backbone" or (data.get("backbone") and not inner):
        data["backbone_config"] = _resnet(inner or data, data.get("dilation"))
        for key in ("backbone", "backbone_kwargs", "use_timm_backbone", "use_pretrained_backbone"):
            data.pop(key, None)
    return data


def _resnet(given: dict[str, Any], dilated: object) -> dict[str, Any]:
    if given.get("backbone") not in _TIMM_RESNETS or dilated:
        raise InvalidConfig(
            f"the backbone {given.get('backbone')}{', dilated,' if dilated else ''} is not "
            "supported; export the model to ONNX, or register it as a python version",
            "config.json",
        )
    layer, depths, widths = _TIMM_RESNETS[given["backbone"]]
    stages = (given.get("backbone_kwargs") or given).get("out_indices") or [1, 2, 3, 4]
    return {
        "model_type": "resnet",
        "layer_type": layer,
        "depths": depths,
        "hidden_sizes": widths,
        "out_indices": list(stages),
    }


def _without_timm(name: str) -> str:
    match = _TIMM_WEIGHT.fullmatch(name)
    if not match:
        return name
    backbone, stage, block, part, leaf = match.groups()
    kind = "convolution" if part.startswith("conv") or part == "downsample.0" else "normalization"
    if stage is None:
        return f"{backbone}.embedder.embedder.{kind}.{leaf}"
    step = "shortcut" if part.startswith("downsample") else f"layer.{int(part[-1]) - 1}"
    return f"{backbone}.encoder.stages.{int(stage) - 1}.layers.{block}.{step}.{kind}.{leaf}"
