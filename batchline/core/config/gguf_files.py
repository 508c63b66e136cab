"""Tells from their names which GGUF files are models, and which parts make up a split one."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from batchline.core.errors import InvalidConfig

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
# An image encoder, and the statistics from which quantizations were made.
_COMPANION = re.compile(r"mmproj|^imatrix|\.imatrix\.gguf$", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?\d\d|MXFP\d)(?:_[a-z0-9]+)*(?![a-z0-9])",
    re.IGNORECASE,
)


def gguf_models(files: Sequence[str]) -> list[str]:
    """Return the GGUF files that each hold a model, or the first part of one."""
    return [
        file
        for file in files
        if file.lower().endswith(".gguf")
        and not _COMPANION.search(PurePosixPath(file).name)
        and not ((part := _PART.fullmatch(file)) and int(part[2]) > 1)
    ]


def gguf_parts(model: str, files: Collection[str]) -> list[str]:
    """Return all the files of a model. Raise InvalidConfig if one is not among `files`."""
    if not (first := _PART.fullmatch(model)):
        return [model]
    parts = [f"{first[1]}-{at + 1:05}-of-{first[3]}.gguf" for at in range(int(first[3]))]
    if missing := next((part for part in parts if part not in files), None):
        problem = f"the model is split into {len(parts)} files, and {missing} is missing"
        raise InvalidConfig(f"{problem}; register all of them, or their folder", model)
    return parts


def quantization_of(model: str) -> str:
    """Return the quantization that a file's name gives, such as Q4_K_M, or else that name."""
    name = PurePosixPath(model).name
    found: list[str] = _QUANTIZATION.findall(name)
    return found[-1].upper() if found else name
