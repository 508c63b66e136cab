"""Reads the metadata at the start of a GGUF file, and refuses a file that generates no text."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from batchline.core.errors import InvalidConfig

# The format of each type of value, by its number in the file.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
# The largest vocabularies take some 20 MB.
_MAX_BYTES = 2**27
_MAX_KEYS = 2**16
_RANK_POOLING = 4


@dataclass(frozen=True)
class Header:
    """What a GGUF file says of its model. `template` is empty if it has no chat template."""

    context_tokens: int
    vocabulary_size: int
    template: str


def read_header(file: Path) -> Header:
    """Return the header of a model that generates text. Raise InvalidConfig for any other file."""
    try:
        with file.open("rb") as stream:
            found = _Reader(stream).metadata()
    except ValueError as error:
        raise InvalidConfig(str(error), file.name) from None
    architecture = str(found.get("general.architecture"))
    if (kind := found.get("general.type", "model")) != "model":
        problem = f"it holds no whole model: its general.type is {kind!r:.40}"
        raise InvalidConfig(problem, file.name)
    pooling = found.get(f"{architecture}.pooling_type")
    if pooling or found.get(f"{architecture}.attention.causal") is False:
        what = "a reranker" if pooling == _RANK_POOLING else "an embedder or a reranker"
        raise InvalidConfig(
            f"it is {what}, and a GGUF file is served only to generate text; register the "
            "model's safetensors or ONNX files, which `batchline optimize` can quantize",
            file.name,
        )
    counts = found.get(f"{architecture}.context_length"), found.get("tokenizer.ggml.tokens")
    context, vocabulary = (max(count, 0) if isinstance(count, int) else 0 for count in counts)
    template = found.get("tokenizer.chat_template.tool_use") or found.get("tokenizer.chat_template")
    return Header(context, vocabulary, template if isinstance(template, str) else "")


class _Reader:
    """Reads the metadata. An array gives only its length: the gguf package takes seconds on one."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._left = _MAX_BYTES

    def metadata(self) -> dict[str, Any]:
        start = self._stream.read(4)
        if start != b"GGUF":
            pointer = start + self._stream.read(19) == b"version https://git-lfs"
            cause = "it is a Git LFS pointer" if pointer else "it does not start with GGUF"
            raise ValueError(f"not a GGUF file: {cause}")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its GGUF version is {version}; expected 2 or 3, little-endian")
        _tensors, count = self._number("Q"), self._number("Q")
        if count > _MAX_KEYS:
            raise ValueError(f"the file is damaged: it claims {count} keys of metadata")
        return {self._text(): self._value(self._number("I")) for _ in range(count)}

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY:
            return self._number(_format(kind))
        kind, count = self._number("I"), self._number("Q")
        if kind != _STRING:
            self._stream.seek(self._spend(count * struct.calcsize(_format(kind))), io.SEEK_CUR)
            return count
        for _ in range(count):
            self._bytes(self._number("Q"))
        return count

    def _text(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def _bytes(self, size: int) -> bytes:
        if len(data := self._stream.read(self._spend(size))) < size:
            raise ValueError("the file is cut short, within its metadata")
        return data

    def _spend(self, size: int) -> int:
        self._left -= size
        if self._left < 0:
            raise ValueError(f"the file is damaged: its metadata is over {_MAX_BYTES} bytes")
        return size


def _format(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"the file is damaged: its metadata has a value of the type {kind}")
    return _NUMBERS[kind]
