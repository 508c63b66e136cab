"""Splits a reply into its reasoning, its answer and its tool calls, as it is generated."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from batchline.core.data.generation import CallPart
from workers.generation.structured.dialect import ChatDialect, sign


@dataclass
class ReplyParts:
    """What some more of a reply adds to each of its parts."""

    text: str = ""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)


class ReplyReader:
    """Reads a reply's text, in which each marker's token is written as its `sign`.

    It withholds what may be the start of a marker, and drops the whitespace around one. A grammar
    has shaped the calls, so one can be cut off but not malformed. Calls of the tools in `names`
    start the answer or, with `in_text`, follow any text. `spell` gives a token's ordinary text.
    """

    def __init__(
        self,
        dialect: ChatDialect,
        names: Sequence[str],
        spell: Callable[[int], str],
        *,
        thinking: bool,
        in_text: bool,
        trim: bool,
    ) -> None:
        self.count = 0
        self._spellings = {ord(sign(m)): spell(token) for m, token in dialect.tokens.items()}
        self._thought = [dialect.forms(marker) for marker in dialect.thought or ()]
        self._openers = dialect.forms(dialect.calls.opener) if names else []
        self._bare = bool(names) and dialect.calls.bare
        self._head = dialect.pattern(dialect.calls.head, names)
        self._end = dialect.pattern(f"{dialect.calls.after_arguments}({dialect.calls.last})?", ())
        self._in_text = in_text
        # Whether to drop the whitespace that comes next.
        self._trim = trim or thinking
        self._unread = ""
        self._depth, self._in_string, self._escaped = 0, False, False
        # Each state reads what it can, and sets the next state if it has come to its end.
        self._state = self._reasoning if thinking else self._start

    @property
    def thinking(self) -> bool:
        return self._state == self._reasoning

    def expect_no_calls(self) -> None:
        self._openers, self._bare = [], False

    def add(self, text: str, last: bool = False) -> ReplyParts:
        """Read more text. With `last`, also give up all that is withheld."""
        self._unread += text
        parts, state = ReplyParts(), None
        while state != self._state:
            state = self._state
            state(parts)
        if last:
            if self.count and (end := self._end.match(self._unread)):
                self._unread = self._unread[end.end() :].strip()
            rest = self._take(len(self._unread))
            if self.thinking:
                parts.reasoning += rest
            else:
                parts.text += rest
        return parts

    def _start(self, parts: ReplyParts) -> None:
        text, openers = self._unread.lstrip(), self._thought[0] if self._thought else []
        if opener := next(filter(text.startswith, openers), None):
            self._unread, self._trim, self._state = text[len(opener) :], True, self._reasoning
        elif not any(opener.startswith(text) for opener in openers):
            self._state = self._start_of_answer

    def _reasoning(self, parts: ReplyParts) -> None:
        self._drop_whitespace()
        text, closer = self._until(self._thought[1])
        parts.reasoning += text
        if closer:
            self._unread = self._unread.lstrip()[len(closer) :]
            self._trim, self._state = True, self._start_of_answer

    def _start_of_answer(self, parts: ReplyParts) -> None:
        self._drop_whitespace()
        text = self._unread.lstrip()
        if text.startswith(tuple(self._openers)) or (self._bare and self._head.match(text)):
            self._state = self._call
        elif self._bare and text.startswith("{"):
            return
        elif self._unread and not any(opener.startswith(text) for opener in self._openers):
            self._state = self._answer

    def _answer(self, parts: ReplyParts) -> None:
        text, opener = self._until(self._openers if self._in_text else [])
        parts.text += text
        if opener:
            self._state = self._call

    def _call(self, parts: ReplyParts) -> None:
        if head := self._head.search(self._unread):
            parts.calls.append(CallPart(self.count, f"call_{secrets.token_hex(12)}", head["name"]))
            self.count += 1
            self._unread, self._state = self._unread[head.end() :], self._arguments

    def _arguments(self, parts: ReplyParts) -> None:
        if not self._depth:
            self._unread = "".join(self._unread.partition("{")[1:])
        end = 0
        for character in self._unread:
            end += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self._state = self._call
                break
        if end:
            parts.calls.append(CallPart(self.count - 1, "", "", self._take(end)))

    def _drop_whitespace(self) -> None:
        if self._trim:
            self._unread = self._unread.lstrip()
            self._trim = not self._unread

    def _until(self, markers: Sequence[str]) -> tuple[str, str | None]:
        """Take the text that is surely before any of the markers. Return it, and the one found."""
        text = self._unread
        if not markers:
            return self._take(len(text)), None
        at, found = min(((text.find(m), m) for m in markers if m in text), default=(0, None))
        while not any(marker.startswith(text[at : at + len(marker)]) for marker in markers):
            at += 1
        return self._take(len(text[:at].rstrip())), found

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        return taken.translate(self._spellings)
