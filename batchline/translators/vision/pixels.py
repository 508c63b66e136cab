"""Turns an image file into a model's tensor: resizes, crops, normalises and lays it out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from batchline.core.config.options import parse_options, to_data
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS, TEXTS, Array, Misfit, Tensors, cast
from batchline.core.errors import InvalidConfig, InvalidInput
from batchline.translators.model import bad_option, listed
from batchline.translators.options import ImageOptions
from batchline.translators.vision.decode import decode_image
from batchline.translators.vision.preprocessor import (
    COMPLETE,
    check_known,
    preprocessor_options,
    read_preprocessor,
)

# Sizes are (width, height) here, as in Pillow; options give the height first, as tensors do.
Size = tuple[int, int]

_BARS = "#727272"


@dataclass(frozen=True)
class Geometry:
    """Records how an image was resized and cropped, so that boxes can be mapped back to it."""

    original: Size
    resized: Size
    seen: Size
    # The corner of what the model saw, within the resized image.
    corner: Size

    def to_original(self, boxes: Array) -> Array:
        """Map boxes (left, top, right, bottom) from the model's pixels to the original's."""
        scale = np.divide(self.original, self.resized)
        moved: Array = (boxes + np.tile(self.corner, 2)) * np.tile(scale, 2)
        return moved


class Pixels:
    """Preprocesses images for one version. It keeps no state, so threads may share it."""

    def __init__(self, given: ImageOptions, folder: Path, model: Signature) -> None:
        own = {k: v for k, v in to_data(given).items() if k in ImageOptions.__struct_fields__}
        self._file = {} if own.keys() >= COMPLETE else read_preprocessor(folder)
        from_file = preprocessor_options(self._file) if self._file else {}
        self._options = options = parse_options(from_file | own, ImageOptions, "translator.options")
        self._input, self._mask = _image_inputs(model)
        shape = self._input.shape
        self._layout = options.layout or _layout_of(self._input)
        if len(shape) == 2:
            depth, (height, width) = 1, shape
        else:
            depth, height, width = shape if self._layout == "CHW" else (shape[2], *shape[:2])
        self._channels = options.channels or ("L" if depth == 1 else "RGB")
        if depth not in (-1, len(self._channels)):
            raise bad_option("channels", f"{self._channels} does not fit {listed([self._input])}")

        self._resize, self._crop = options.resize, options.crop
        if self._crop:
            self._crop = (self._crop[0], self._crop[-1])
        if self._resize is None and not self._crop and -1 not in (height, width):
            self._resize = (height, width)
        exact = self._resize if len(self._resize or ()) == 2 else None
        if options.letterbox and not exact:
            raise bad_option("letterbox", "needs resize as height and width")
        final = self._crop or exact
        if final and not all(a in (-1, b) for a, b in zip((height, width), final, strict=True)):
            raise bad_option("resize", f"gives {list(final)}, unlike {listed([self._input])}")
        if self._resize and not final and -1 not in (height, width):
            raise bad_option("crop", f"is needed to give {[height, width]} from any proportions")
        self._values = self._value_table()

    def check_declared(self, yolo: bool = False) -> None:
        """Refuse to guess how the model was trained. YOLO's format fixes the pixels' range."""
        check_known(self._file)
        options = self._options
        if yolo and options.letterbox is None and len(self._resize or ()) == 2 and not self._file:
            raise bad_option(
                "letterbox",
                "no file says how images are brought to the model's size; add `letterbox: true` "
                "to keep their proportions, as Ultralytics does, or `letterbox: false` to stretch",
            )
        if not yolo and self._input.datatype in FLOATS and None in (options.mean, options.std):
            raise bad_option(
                "std" if options.mean else "mean",
                "no preprocessor_config.json says how pixels were normalised in training; add "
                "`mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]` for ImageNet's way, "
                "`mean: [0], std: [1]` for 0 to 1, or `scale: 1, mean: [0], std: [1]` for 0 to 255",
            )
        if (
            options.scale is None
            and self._input.datatype in FLOATS
            and max(options.mean or [0]) > 1
        ):
            message = "the mean is above 1, but pixels are scaled to 0 to 1 first; add `scale: 1`"
            raise bad_option("scale", message)

    def __call__(self, data: bytes) -> tuple[Tensors, Geometry]:
        options = self._options
        mode = "L" if self._channels == "L" else "RGB"
        image = decode_image(data, mode, options.alpha, options.max_pixels)
        original, resized = image.size, self._resized(*image.size)
        if resized[0] * resized[1] > options.max_pixels:
            message = f"{original[0]}x{original[1]} is too narrow to resize within max_pixels"
            raise InvalidInput(message, "image")
        image = image.resize(resized, Image.Resampling[(options.resample or "bilinear").upper()])
        frame = self._crop or (self._resize if options.letterbox else None)
        seen = (frame[1], frame[0]) if frame else resized
        left, top = (resized[0] - seen[0]) // 2, (resized[1] - seen[1]) // 2
        if options.letterbox:
            left, top = -((seen[0] - resized[0]) // 2), -((seen[1] - resized[1]) // 2)
            bars = Image.new(mode, seen, _BARS)
            bars.paste(image, (-left, -top))
            image = bars
        elif frame:
            image = image.crop((left, top, left + seen[0], top + seen[1]))
        return self._tensors(image), Geometry(original, resized, seen, (left, top))

    def _resized(self, width: int, height: int) -> Size:
        if not self._resize:
            return width, height
        if self._options.letterbox:
            scale = min(self._resize[1] / width, self._resize[0] / height)
            return max(1, round(width * scale)), max(1, round(height * scale))
        if len(self._resize) == 2:
            return self._resize[1], self._resize[0]
        # Rounded as transformers rounds, since one pixel more moves every other.
        short, long = sorted((width, height))
        side: float = self._resize[0]
        if self._options.max_side and long / short * side > self._options.max_side:
            side = self._options.max_side * short / long
        if round(side) != short:
            short, long = max(1, round(side)), int(side * long / short)
        if step := self._options.multiple_of:
            short, long = (max(step, length - length % step) for length in (short, long))
        return (short, long) if width < height else (long, short)

    def _value_table(self) -> Array:
        """Return a lookup table of the model's value for each channel and each of 256 levels."""
        options, depth = self._options, len(self._channels)
        scale = options.scale
        if scale is None:
            scale = 1 / 255 if self._input.datatype in FLOATS else 1
        mean, std = np.array(options.mean or [0]), np.array(options.std or [1])
        if max(len(mean), len(std)) > depth:
            raise bad_option("mean", "a grey image has one mean and one std")
        values = (np.arange(256) * scale - mean[:, None]) / std[:, None]
        try:
            return cast(np.broadcast_to(values, (depth, 256)), self._input.datatype)
        except Misfit as error:
            raise bad_option("scale", f"the pixels do not fit the model: {error}") from error

    def _tensors(self, image: Image.Image) -> Tensors:
        bands = [np.asarray(image.getchannel(name)) for name in self._channels]
        planes = [values.take(band) for values, band in zip(self._values, bands, strict=True)]
        flat = len(self._input.shape) == 2
        pixels = planes[0] if flat else np.stack(planes, 0 if self._layout == "CHW" else -1)
        tensors = {self._input.name: pixels}
        if self._mask:
            shape = planes[0].shape if -1 in self._mask.shape else self._mask.shape
            tensors[self._mask.name] = np.ones(
                shape, bool if self._mask.datatype == "BOOL" else int
            )
        return tensors


def _image_inputs(model: Signature) -> tuple[TensorSpec, TensorSpec | None]:
    masks = [spec for spec in model.inputs if spec.name == "pixel_mask"]
    others = [spec for spec in model.inputs if spec not in masks]
    needed = others if len(others) == 1 else [spec for spec in others if spec.required]
    if len(needed) != 1 or len(needed[0].shape) not in (2, 3) or needed[0].datatype in TEXTS:
        raise InvalidConfig(
            f"expected a model that takes one image; it takes {listed(model.inputs)}", "translator"
        )
    return needed[0], masks[0] if masks else None


def _layout_of(spec: TensorSpec) -> str:
    first, last = spec.shape[0] in (1, 3), spec.shape[-1] in (1, 3)
    # Exports of transformers models leave even the channels symbolic.
    if len(spec.shape) == 2 or spec.name == "pixel_values" or first != last:
        return "HWC" if last and not first else "CHW"
    raise bad_option("layout", f"say whether {listed([spec])} is CHW or HWC")
