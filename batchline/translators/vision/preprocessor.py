"""Converts a Hugging Face preprocessor_config.json to the options of an image translator."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from batchline.core.config.options import parse_options
from batchline.core.errors import InvalidConfig
from batchline.translators.files import find_file, read_json
from batchline.translators.model import read_model_config

FILE = "preprocessor_config.json"
# Options that say all of these need nothing from the file.
COMPLETE = frozenset({"resize", "scale", "mean", "std"})
# In the order of Pillow's numbers for them.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# These change nothing for one image in RGB.
_HARMLESS = (
    "image_processor_type", "feature_extractor_type", "processor_class", "_processor_class",
    "_valid_processor_keys", "do_convert_rgb", "do_convert_annotations", "do_reduce_labels",
    "reduce_labels", "do_pad", "format", "data_format", "device", "disable_grouping",
    "return_tensors", "return_segmentation_masks",
)  # fmt: skip
_UNSUPPORTED = ("pad_size", "size_divisor", "rescale_offset", "include_top", "keep_aspect_ratio")

_BICUBIC = {"resample": 3}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_SHORTER = {"default_to_square": False}
_DETR = _SHORTER | {"max_size": 1333}
# The image processors whose steps the keys describe in full, with what each assumes for a key
# that its file leaves out. Others have steps of their own, as LeViT's enlarges and crops.
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {},
    "Pvt": _BICUBIC,
    "Segformer": {},
    "Beit": _BICUBIC,
    "Blip": _BICUBIC,
    "Siglip": _BICUBIC | _SHORTER,
    "DPT": _BICUBIC,
    "DeiT": _BICUBIC | _CROPPED,
    "Bit": _BICUBIC | _CROPPED | _SHORTER,
    "CLIP": _BICUBIC | _CROPPED | _SHORTER,
    "ChineseCLIP": _BICUBIC | _CROPPED | _SHORTER,
    "ConvNext": _BICUBIC | _SHORTER | {"crop_pct": 224 / 256},
    "MobileNetV1": _CROPPED | _SHORTER,
    "MobileNetV2": _CROPPED | _SHORTER,
    "MobileViT": _BICUBIC
    | _CROPPED
    | _SHORTER
    | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "Detr": _DETR,
    "ConditionalDetr": _DETR,
    "DeformableDetr": _DETR,
    "Yolos": _DETR,
    "RTDetr": {"do_normalize": False},
}
# By the `model_type` of config.json, for a file that names no processor.
_BY_MODEL_TYPE = (
    {name.lower(): name for name in PROCESSORS}
    | dict.fromkeys(("resnet", "regnet", "cvt", "convnextv2"), "ConvNext")
    | dict.fromkeys(("swin", "swinv2", "vitmae", "vitmsn"), "ViT")
    | {"dinov2": "Bit"}
)


class _PreprocessorConfig(msgspec.Struct):
    do_resize: bool = True
    size: int | list[int] | dict[str, int | None] | None = None
    default_to_square: bool | None = None
    max_size: int | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 2
    crop_pct: float | None = None
    do_center_crop: bool = False
    crop_size: int | list[int] | dict[str, int | None] | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] | None = None
    image_std: float | list[float] | None = None
    do_flip_channel_order: bool = False


def read_preprocessor(folder: Path) -> dict[str, Any]:
    """Return the version's preprocessor_config.json, or {} if it has none.

    If it names no processor, the one that the model's type implies is added.
    """
    data = read_json(find_file(folder, FILE), dict[str, Any])
    if data and not _processor(data):
        kind = read_model_config(folder).model_type
        data["image_processor_type"] = _BY_MODEL_TYPE.get(kind.replace("_", ""), kind)
    return data


def check_known(data: Mapping[str, Any]) -> None:
    """Refuse a processor or a key that `preprocessor_options` would pass over."""
    if (name := _processor(data)) and name not in PROCESSORS:
        raise unsupported(f"the image processor of {name[:80]}")
    if unknown := _unknown_keys(data):
        raise unsupported(unknown[0][:80])
    # One number is a square to some processors, and the shorter side to others.
    if not name and isinstance(data.get("size"), int) and data.get("do_resize", True):
        raise unsupported("a size of one number with no image_processor_type")


def preprocessor_options(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the translator's options that a file's keys stand for."""
    for key in _unknown_keys(data):
        if key.startswith("do_") or key in _UNSUPPORTED:
            raise unsupported(key)
    name = _processor(data)
    stated = {key: value for key, value in data.items() if value is not None}
    given = parse_options(PROCESSORS.get(name, {}) | stated, _PreprocessorConfig, FILE)
    options: dict[str, Any] = {
        "resize": [],
        "resample": _FILTERS[given.resample],
        "scale": given.rescale_factor if given.do_rescale else 1.0,
        "mean": [0.0],
        "std": [1.0],
    }
    if given.do_center_crop and given.crop_size:
        options["crop"] = _both_sides(given.crop_size, "crop_size")
    if given.do_resize:
        options |= _resizing(given, name) | ({"multiple_of": 16} if name == "Yolos" else {})
    if given.do_normalize:
        if given.image_mean is None or given.image_std is None:
            raise unsupported("do_normalize without image_mean and image_std")
        for option, numbers in (("mean", given.image_mean), ("std", given.image_std)):
            options[option] = numbers if isinstance(numbers, list) else [numbers]
    if given.do_flip_channel_order:
        options["channels"] = "BGR"
    return options


def _processor(data: Mapping[str, Any]) -> str:
    name = data.get("image_processor_type") or data.get("feature_extractor_type") or ""
    return re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(name))


def _unknown_keys(data: Mapping[str, Any]) -> list[str]:
    """Return the keys that are switched on, and are neither read nor harmless."""
    known = (*_PreprocessorConfig.__struct_fields__, *_HARMLESS)
    idle = ("ensure_multiple_of", 1)
    return [
        key for key, value in data.items() if value and key not in known and (key, value) != idle
    ]


def _resizing(given: _PreprocessorConfig, name: str) -> dict[str, Any]:
    size = given.size
    # Of the known processors, only ConvNeXt's reads crop_pct.
    crop_pct = given.crop_pct if name == "ConvNext" or name not in PROCESSORS else None
    if isinstance(size, int):
        # Old files give one number, for a square or for the shorter side.
        square = given.default_to_square
        if square is None:
            cropped = given.do_center_crop and name not in PROCESSORS
            square = not (crop_pct or given.max_size or cropped)
        size = size if square else {"shortest_edge": size, "longest_edge": given.max_size}
    if not isinstance(size, dict) or not (side := size.get("shortest_edge")):
        return {"resize": _both_sides(size, "size")}
    if crop_pct and name.startswith("ConvNext") and side >= 384:
        return {"resize": [side, side]}
    if crop_pct:
        return {"resize": [int(side / crop_pct)], "crop": [side, side]}
    longest = size.get("longest_edge")
    return {"resize": [side]} | ({"max_side": longest} if longest else {})


def _both_sides(size: int | list[int] | dict[str, int | None] | None, key: str) -> list[Any]:
    if isinstance(size, int):
        return [size, size]
    sides = [size.get("height"), size.get("width")] if isinstance(size, dict) else size
    if not sides or len(sides) != 2 or not all(sides):
        raise unsupported(f"{key}: {size}")
    return list(sides)


def unsupported(setting: str) -> InvalidConfig:
    return InvalidConfig(
        f"{setting} is not supported; set the translator's resize, scale, mean and std, "
        "or ship a translator of your own",
        FILE,
    )
