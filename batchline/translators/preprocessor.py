"""A Hugging Face preprocessor_config.json, as the options of an image translator."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from batchline.core.errors import InvalidConfig
from batchline.core.options import parse_options
from batchline.translators.files import find_file, read_json

FILE = "preprocessor_config.json"
# Options that say all of these need nothing from the file.
COMPLETE = frozenset({"resize", "scale", "mean", "std"})
# In the order of Pillow's numbers for them.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# These change nothing for one image in RGB.
_HARMLESS = ("do_convert_rgb", "do_convert_annotations", "do_reduce_labels", "do_pad")
_UNSUPPORTED = ("pad_size", "size_divisor", "rescale_offset", "include_top", "keep_aspect_ratio")


class _Settings(msgspec.Struct):
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    size: int | list[int] | dict[str, int | None] | None = None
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
    """The options that the version's file stands for; none without the file."""
    file = find_file(folder, FILE)
    return preprocessor_options(read_json(file, dict[str, Any])) if file else {}


def preprocessor_options(data: Mapping[str, Any]) -> dict[str, Any]:
    known = (*_Settings.__struct_fields__, *_HARMLESS)
    for key, value in data.items():
        if value and key not in known and (key.startswith("do_") or key in _UNSUPPORTED):
            raise unsupported(key)
    given = parse_options({k: v for k, v in data.items() if v is not None}, _Settings, FILE)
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
        options |= _resizing(given)
    if given.do_normalize:
        if given.image_mean is None or given.image_std is None:
            raise unsupported("do_normalize without image_mean and image_std")
        for name, numbers in (("mean", given.image_mean), ("std", given.image_std)):
            options[name] = numbers if isinstance(numbers, list) else [numbers]
    if given.do_flip_channel_order:
        options["channels"] = "BGR"
    return options


def _resizing(given: _Settings) -> dict[str, Any]:
    kind = given.image_processor_type or given.feature_extractor_type
    size = given.size
    if isinstance(size, int):
        # Old files give one number, which these families take for a square.
        square = kind.startswith(("ViT", "DeiT", "Beit"))
        shorter = given.crop_pct or given.max_size or (given.do_center_crop and not square)
        size = {"shortest_edge": size, "longest_edge": given.max_size} if shorter else size
    if not isinstance(size, dict) or not (side := size.get("shortest_edge")):
        return {"resize": _both_sides(size, "size")}
    if given.crop_pct and kind.startswith("ConvNext") and side >= 384:
        return {"resize": [side, side]}
    if given.crop_pct:
        return {"resize": [int(side / given.crop_pct)], "crop": [side, side]}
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
