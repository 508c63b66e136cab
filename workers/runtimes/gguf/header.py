"""Reads the metadata at the start of a GGUF file, and refuses a file that generates no text."""

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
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
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
# Gemma's 6,000 take 80,000 characters. The start of a long one is enough to find it by.
_MAX_CONTROL_CHARACTERS, _CONTROL_START = 2**19, 64
_MARKER, _LOOKS_CONTROL = re.compile(rb"<.+>|\[.+\]"), re.compile(rb"<\|.+\|>")


@dataclass(frozen=True)
class Header:
    """What a GGUF file says of its model. `template` is empty if it has no chat template."""

    context_tokens: int
    vocabulary_size: int
    template: str
    control_tokens: frozenset[str] = frozenset()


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

    def given(key: str, kind: type) -> Any:
        return value if isinstance(value := found.get(key), kind) else kind()

    tokens, kinds = given("tokenizer.ggml.tokens", list), found.get("tokenizer.ggml.token_type")
    templates = [given(f"tokenizer.chat_template{use}", str) for use in (".tool_use", "")]
    control = _control_tokens(
        tokens, kinds if isinstance(kinds, memoryview) else (), "".join(templates).encode()
    )
    if sum(map(len, control)) > _MAX_CONTROL_CHARACTERS:
        raise InvalidConfig(f"it has too many control tokens: {len(control)}", file.name)
    context = max(given(f"{architecture}.context_length", int), 0)
    return Header(context, len(tokens), templates[0] or templates[1], control)


def _control_tokens(tokens: list[bytes], kinds: Iterable[int], template: bytes) -> frozenset[str]:
    """Return the tokens that only a template may write. Files do not mark them all as such."""
    return frozenset(
        text
        for token, kind in zip(tokens, chain(kinds, repeat(0)), strict=False)
        if kind in (_UNKNOWN, _CONTROL)
        or _LOOKS_CONTROL.fullmatch(token)
        or (kind == _USER_DEFINED and _MARKER.fullmatch(token) and token in template)
        if len(text := token.decode(errors="ignore")[:_CONTROL_START]) > 1
    )


class _Reader:
    """Reads the metadata, on which the gguf package takes seconds. An array's texts stay bytes."""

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
        if kind == _STRING:
            return [self._bytes(self._number("Q")) for _ in range(count)]
        code: Any = _format(kind)
        return memoryview(self._bytes(count * struct.calcsize(code))).cast(code)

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
