"""Tokens to text that is safe to show at once: whole characters, and no part of a stop sequence."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

# What a tokenizer writes for bytes that are not, or not yet, a character.
_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Decodes each token after those before it, which decide whether it starts with a space."""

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
        """What is held back, for when no token will follow."""
        return self._decode(self._shown + self._withheld)[len(self._decode(self._shown)) :]


class Stops:
    """Passes text on up to the first stop sequence, and holds back what may be the start of one."""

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
