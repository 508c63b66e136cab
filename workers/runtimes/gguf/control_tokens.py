"""Keeps a caller's text from spelling a control token, and so from forging a chat's turns.

llama.cpp reads such a spelling as the token, wherever it stands in the rendered chat.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

import msgspec

from batchline.core.data import json_text
from batchline.core.data.chat import Message
from batchline.core.data.tensors import Misfit
from batchline.core.errors import InvalidInput

_ZERO_WIDTH_SPACE = "\u200b"


class ControlTokens:
    """Breaks up each spelling of these tokens, with a space of no width after its first letter."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._start = re.compile(f"(?={_any_of(sorted(tokens)) if tokens else '(?!)'}).", re.DOTALL)

    def messages(self, messages: list[Message]) -> list[Message]:
        return [self._broken(message) for message in messages]

    def tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return tools with their descriptions broken up.

        Raise InvalidInput for a spelling elsewhere, since a call would have to repeat it.
        """
        described = [self._broken(tool, only="description") for tool in tools]
        if self._broken(described) != described:
            problem = "a name or a value in a tool spells one of the model's control tokens"
            raise InvalidInput(problem, "parameters.tools")
        return described

    def _broken(self, value: Any, only: str = "", key: str = "") -> Any:
        """Return JSON with every text broken up, or `only` the texts under that key."""
        if isinstance(value, list):
            return [self._broken(each, only) for each in value]
        if isinstance(value, dict):
            return {self._broken(k, only): self._broken(v, only, k) for k, v in value.items()}
        if not isinstance(value, str) or only not in ("", key):
            return value
        if key == "arguments" and "\\" in value:
            # llama.cpp decodes a call's arguments, and with them any escapes.
            try:
                value = msgspec.json.encode(json_text.from_text(value, len(value))).decode()
            except Misfit as error:
                raise InvalidInput(f"a call's arguments: {error}", "messages") from None
        return self._start.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", value)


def _any_of(texts: list[str]) -> str:
    """Return a pattern for sorted texts that tries each start once, since there are thousands."""
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in alike])
        for first, alike in groupby(texts, lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)})"
