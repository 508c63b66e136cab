"""Sets up the grammar and the reader of one reply, and takes each token to both."""

from collections.abc import Sequence
from dataclasses import replace

from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput
from workers.generation.generator import Generation
from workers.generation.structured.conversation import functions
from workers.generation.structured.dialect import ChatDialect, sign
from workers.generation.structured.grammar import GrammarWriter
from workers.generation.structured.matching import GrammarCompiler, Matcher
from workers.generation.structured.reader import ReplyParts, ReplyReader
from workers.generation.text import Decode

_TOOLS, _SCHEMA = "parameters.tools", "parameters.json_schema"
# Enough of a prompt's last tokens to spell a marker and the whitespace after it.
_TAIL_TOKENS = 20


class StructuredReply:
    """One generation's reply. Creating it raises InvalidInput if its schemas cannot be enforced.

    It is one that any of its grammars allows. Calls and answers may need a grammar each, since
    both can start with "{", and the lexer of a single grammar would have to choose too early.
    """

    def __init__(
        self,
        generation: Generation,
        prompt: Sequence[int],
        dialect: ChatDialect,
        compiler: GrammarCompiler,
        decode: Decode,
    ) -> None:
        sampling, thinking = generation.sampling, False
        if isinstance(generation.prompt, str):
            dialect = ChatDialect()
        self.signs = {token: sign(marker) for marker, token in dialect.tokens.items()}
        if dialect.thought:
            tail = "".join([self.signs.get(t) or decode([t]) for t in prompt[-_TAIL_TOKENS:]])
            thinking, ended = (
                tail.rstrip().endswith((*dialect.forms(m),)) for m in dialect.thought
            )
            dialect = replace(dialect, thought=None) if ended else dialect
        names = [function["name"] for function in functions(sampling)]
        has_schema = sampling.json_schema is not None
        forced = sampling.tool_choice not in ("auto", "none")
        in_text = bool(names) and not (forced or has_schema or dialect.calls.bare)

        def calls(only_strict: bool) -> Matcher:
            grammar = GrammarWriter(sampling, dialect, thinking).calls(in_text, only_strict)
            return compiler.compile(grammar, _TOOLS)

        self._matchers: list[Matcher] = []
        if names:
            try:
                self._matchers.append(calls(only_strict=False))
            except InvalidInput:
                if all(tool["function"].get("strict") for tool in sampling.tools):
                    raise
                self._matchers.append(calls(only_strict=True))
        if (has_schema or sampling.tools) and not (forced or in_text):
            grammar = GrammarWriter(sampling, dialect, thinking).answer()
            self._matchers.append(compiler.compile(grammar, _SCHEMA if has_schema else _TOOLS))
        self.reader = ReplyReader(
            dialect,
            names,
            lambda token: decode([token]),
            thinking=thinking,
            in_text=in_text,
            trim=has_schema,
        )

    @property
    def constrained(self) -> bool:
        return bool(self._matchers)

    @property
    def complete(self) -> bool:
        """Whether it has a grammar, and that lets nothing more follow."""
        return self.constrained and all(matcher.complete for matcher in self._matchers)

    def allowed(self) -> Array | None:
        """Return the bitmask of the tokens that may come next, or None if any may."""
        masks = [matcher.allowed() for matcher in self._matchers]
        return masks[0] | masks[-1] if masks else None

    def advance(self, token: int) -> None:
        """Move past a token in each grammar that allows it."""
        if len(self._matchers) > 1:
            calls, answer = self._matchers
            if not calls.takes(token):
                self._matchers = [answer]
                self.reader.expect_no_calls()
            elif not answer.takes(token):
                self._matchers = [calls]
        for matcher in self._matchers:
            matcher.add(token)

    def read(self, text: str, last: bool) -> ReplyParts:
        """Read the text of the token that was last passed to `advance`."""
        parts = self.reader.add(text, last)
        if parts.calls:
            del self._matchers[1:]
        return parts
