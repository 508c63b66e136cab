"""Turns tokens into text that can be shown at once: whole characters, and no part of a stop."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

# What a tokenizer writes for bytes that are not, or not yet, a character.
_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes tokens one at a time, and withholds the bytes of an incomplete character.

    Each token is decoded after those before it, which decide whether it starts with a space.
    """

    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._shown = list(before[-_CONTEXT_TOKENS:])
        while _INCOMPLETE in decode(self._shown):
            del self._shown[0]
        self._withheld: list[int] = []

    def add(self, token: int) -> str:
        self._withheld.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._shown, self._withheld = self._withheld, []
        return text

    def rest(self) -> str:
        """Return the text that is withheld, for when no token will follow."""
        return self._decode(self._shown + self._withheld)[len(self._decode(self._shown)) :]


class Stops:
    """Passes text on up to the first stop sequence, and withholds what may be the start of one."""

    def __init__(self, sequences: Sequence[str]) -> None:
        self.found = False
        self.withheld = ""
        self._sequences = sequences

    def add(self, text: str) -> str:
        text = self.withheld + text
        if places := [at for stop in self._sequences if (at := text.find(stop)) >= 0]:
            self.found, self.withheld = True, ""
            return text[: min(places)]
        end = 0
        while end < len(text) and not any(s.startswith(text[end:]) for s in self._sequences):
            end += 1
        self.withheld = text[end:]
        return text[:end]
