"""Makes up items of many lengths and sizes, which show whether a graph's open axes stayed open."""

import base64
import io
import math
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

from batchline.core.data.signature import TensorSpec
from workers.optimization.interface import Inputs, Original

# An exporter may fix a length, or take a branch that holds only for some, such as the even ones.
_LENGTHS = (1, 2, 3, 5, 8, 13, 14, 16, 17, 30, 33, 62, 64, 127, 257, 510)
_PICTURES = ((1, 1), (32, 32), (97, 130), (224, 224), (301, 83))
_MAX_ELEMENTS = 2**17
_WORDS = "we met a new doctor in the old town after she had read my long report".split()  # noqa: SIM905


def probes(original: Original) -> Iterator[Inputs]:
    """Yield copies of the first row with other lengths of text, sizes of image or open axes."""
    row = original.rows[0]
    specs = [spec for spec in original.version.signature.inputs if row.get(spec.name) is not None]
    if any(spec.name == "image" and spec.datatype == "BYTES" for spec in specs):
        yield from ({**row, "image": _picture(*size)} for size in _PICTURES)
    if stretchy := [spec for spec in specs if -1 in spec.shape or spec.datatype == "STRING"]:
        for length in _LENGTHS:
            shapes = [[length if axis == -1 else axis for axis in s.shape] for s in stretchy]
            if sum(map(math.prod, shapes)) <= _MAX_ELEMENTS:
                yield {**row, **{s.name: _stretched(s, row[s.name], length) for s in stretchy}}


def _stretched(spec: TensorSpec, value: Any, length: int) -> Any:
    if not spec.shape:
        return " ".join(islice(cycle(_WORDS), length, 2 * length))
    array = np.array(value, object)
    for axis, size in enumerate(spec.shape):
        if size == -1 and array.size:
            array = array.take(range(length), axis, mode="wrap")
    return array.tolist()


def _picture(height: int, width: int) -> dict[str, str]:
    # Only a version with an image translator is sure to have Pillow.
    from PIL import Image

    coarse = np.random.default_rng(height).integers(0, 256, (6, 6, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((width, height)).save(file, "PNG")
    return {"b64": base64.b64encode(file.getvalue()).decode()}
