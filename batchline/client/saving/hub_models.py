"""Holds what the savers of transformers and sentence-transformers share."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from packaging.requirements import Requirement

from batchline.client.saving.packages import Packages
from batchline.core.config.environment import EnvironmentConfig
from batchline.core.config.requirements import TRANSFORMERS_RELEASES
from batchline.core.config.version_config import VersionConfig
from batchline.core.data.tensors import Tensors, object_array
from batchline.core.errors import InvalidConfig


def hub_config(task: str | None, takes_text: bool) -> VersionConfig:
    """Return the config for a folder of safetensors.

    A release that the runtime cannot run on is not recorded, and another reads its files.
    """
    pins = []
    for supported in map(Requirement, TRANSFORMERS_RELEASES):
        if takes_text or supported.name != "tokenizers":
            pin = str(Packages().pin(supported.name))
            pins += [pin] if supported.specifier.contains(pin.partition("==")[2]) else []
    environment = EnvironmentConfig(requirements=tuple(sorted(pins)))
    return VersionConfig("transformers", {"task": task} if task else {}, environment=environment)


def text_inputs(names: tuple[str, ...], rows: Any) -> Tensors:
    """Return the inputs for texts, pairs of texts, or a table with a column for each input.

    The inputs take as many of `names` as a row has texts.
    """
    if hasattr(rows, "keys") or hasattr(rows, "columns"):
        known = getattr(rows, "columns", None)
        given = [name for name in names if name in (rows if known is None else known)]
        rows = np.transpose([np.array(rows[name], object) for name in given]) if given else rows
    elif len(rows) and isinstance(rows[0], dict):
        rows = [[row[name] for name in names if name in row] for row in rows]
    table = np.array(rows, object)
    table = table[:, np.newaxis] if table.ndim == 1 else table
    fits = table.ndim == 2 and 0 < table.shape[1] <= len(names)
    if not (fits and all(isinstance(cell, str) for cell in table.flat)):
        raise InvalidConfig(f"expected texts for {' and '.join(names)}", "example")
    return dict(zip(names, table.T, strict=False))


def image_inputs(rows: Any) -> Tensors:
    """Return the input for a list of Pillow images, paths, or files' contents."""
    return {"image": np.array([_image_file(image) for image in rows], object)}


def audio_inputs(rows: Any) -> Tensors:
    """Return the input for a list of recordings' paths, or their files' contents."""
    if not all(isinstance(row, bytes | str | Path) for row in rows):
        raise InvalidConfig("expected the paths of recordings", "example")
    files = [row if isinstance(row, bytes) else Path(row).read_bytes() for row in rows]
    return {"audio": object_array(files, [len(files)])}


def _image_file(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | Path):
        return Path(image).read_bytes()
    if not hasattr(image, "getpixel"):
        raise InvalidConfig("expected Pillow images, or their files' paths", "example")
    image.save(file := BytesIO(), "PNG")
    return file.getvalue()
