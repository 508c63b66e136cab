"""Parses protobuf's text format without a schema. Protobuf's parser would need all of Triton's."""

import re
from collections import deque
from typing import Any, TypeAlias

from batchline.core.errors import InvalidConfig

# Each field's values, in order. A value is text or another message.
Message: TypeAlias = dict[str, list[Any]]

_TOKEN = re.compile(r"""\s+|\#[^\r\n]*|("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|.)""")
_WORD = re.compile(r"[\w.+-]+")
_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 20


def parse_pbtxt(text: str, name: str) -> Message:
    """Parse `text` into each field's values. `name` is the file's name, for error messages."""
    return _Parser(text, name).message("", 0)


class _Parser:
    def __init__(self, text: str, name: str) -> None:
        self._text, self._name = text, name
        self._tokens = deque((m[1], m.start()) for m in _TOKEN.finditer(text) if m[1])
        self._tokens.append(("", len(text)))

    def message(self, closer: str, depth: int) -> Message:
        if depth > _MAX_DEPTH:
            raise self._expected(f"no more than {_MAX_DEPTH} levels")
        fields: Message = {}
        while not self._take(closer):
            values = fields.setdefault(
                self._word(f"a name or {closer}" if closer else "a name"), []
            )
            self._take(":")
            if self._take("["):
                while not self._take("]"):
                    values.append(self._value(depth))
                    self._take(",")
            else:
                values.append(self._value(depth))
            self._take(",")
            self._take(";")
        return fields

    def _value(self, depth: int) -> Any:
        for opener, closer in _CLOSERS.items():
            if self._take(opener):
                return self.message(closer, depth + 1)
        # Strings that stand side by side are one string.
        pieces = []
        while len(token := self._tokens[0][0]) > 1 and token[0] in "\"'":
            pieces.append(re.sub(r"\\(.)", r"\1", self._tokens.popleft()[0][1:-1]))
        return "".join(pieces) if pieces else self._word("a value")

    def _word(self, what: str) -> str:
        if not _WORD.fullmatch(self._tokens[0][0]):
            raise self._expected(what)
        return self._tokens.popleft()[0]

    def _take(self, token: str) -> bool:
        found = self._tokens[0][0] == token
        if found:
            self._tokens.popleft()
        return found

    def _expected(self, what: str) -> InvalidConfig:
        token, position = self._tokens[0]
        line = self._text.count("\n", 0, position) + 1
        got = repr(token[:40]) if token else "the end"
        return InvalidConfig(f"expected {what}, got {got}", f"{self._name}, line {line}")
