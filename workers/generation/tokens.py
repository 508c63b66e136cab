"""Turns a generation's prompt into tokens, and the tokens chosen for it into pieces."""

import json
import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from batchline.core.data.generation import FinishReason, Piece
from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput
from workers.generation.generator import Generation, Prompt, input_name
from workers.generation.structured.conversation import for_template
from workers.generation.structured.dialect import ChatDialect
from workers.generation.structured.matching import GrammarCompiler
from workers.generation.structured.reply import StructuredReply
from workers.generation.text import Detokenizer, Stops

# Far above any real text, and low enough that no prompt takes long to split into tokens.
_MAX_CHARACTERS_A_TOKEN = 32


class Vocabulary(Protocol):
    """A model's tokenizer, with the tokens and texts that end a generation."""

    end_tokens: Collection[int]
    # Texts that end every generation, beside an item's own.
    stop_strings: Sequence[str]
    dialect: ChatDialect
    compiler: GrammarCompiler

    def encode(self, prompt: Prompt, **variables: Any) -> list[int]:
        """Return a prompt's tokens. `variables`, such as `tools`, are for the chat template."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the tokens' text, without special tokens."""


def read_prompt(generation: Generation, vocabulary: Vocabulary, limit: int) -> list[int]:
    """Return the prompt's tokens. Raise InvalidInput if there are none, or more than `limit`."""
    prompt, name = generation.prompt, input_name(generation.prompt)
    if generation.image_urls:
        raise InvalidInput("this model takes no images", name)
    variables: dict[str, Any] = {}
    if isinstance(prompt, str):
        size = len(prompt)
    else:
        prompt, variables = for_template(prompt, generation.sampling, vocabulary.dialect)
        size = len(json.dumps([prompt, variables], ensure_ascii=False))
    if size > limit * _MAX_CHARACTERS_A_TOKEN:
        raise InvalidInput(f"it has about {size} characters; the context fits {limit} tokens", name)
    tokens = vocabulary.encode(prompt, **variables)
    if not 0 < len(tokens) <= limit:
        raise InvalidInput(f"it has {len(tokens)} tokens; the context fits 1 to {limit}", name)
    generation.prompt_tokens = len(tokens)
    return tokens


class Logprobs(NamedTuple):
    """The log-probability of a chosen token, and the likeliest tokens with theirs."""

    chosen: float
    top: list[tuple[int, float]]


class Decoding:
    """Extends one generation token by token. `tokens` starts as those that the text continues."""

    def __init__(
        self, generation: Generation, vocabulary: Vocabulary, tokens: list[int], capacity: int
    ) -> None:
        sampling = generation.sampling
        self.tokens = tokens
        self.max_length = len(tokens) + min(sampling.max_new_tokens, capacity)
        self.generation = generation
        self._vocabulary = vocabulary
        self.seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._text = Detokenizer(vocabulary.decode, tokens)
        # The model's own stop sequences end free text, and would only break JSON.
        own_stops = vocabulary.stop_strings if sampling.json_schema is None else ()
        self._stops = Stops((*sampling.stop, *own_stops))
        if sampling.ignore_eos and (sampling.json_schema is not None or sampling.tools):
            problem = "a reply with a schema or tools cannot go on past its end"
            raise InvalidInput(problem, "parameters.ignore_eos")
        self._reply = StructuredReply(
            generation, tokens, vocabulary.dialect, vocabulary.compiler, vocabulary.decode
        )
        for piece in generation.pieces:
            assert piece.token_id is not None
            self._take(piece.token_id)

    def allowed(self) -> Array | None:
        """Return the tokens that may come next, or None if any may.

        They are a row of int32 in which token i is bit i % 32 of word i // 32.
        """
        return self._reply.allowed()

    def add(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Add a chosen token and its piece to the generation."""
        piece = self._take(token)
        if logprobs:
            piece.logprob = logprobs.chosen
            piece.top = [(self._vocabulary.decode([other]), value) for other, value in logprobs.top]
        self.generation.pieces.append(piece)

    def _take(self, token: int) -> Piece:
        generation, sampling, reply = self.generation, self.generation.sampling, self._reply
        reply.advance(token)
        self.tokens.append(token)
        generation.generated_tokens += 1
        is_end = token in self._vocabulary.end_tokens
        ends = reply.complete if reply.constrained else is_end and not sampling.ignore_eos
        last = ends or len(self.tokens) >= self.max_length
        own, marked = self._decode(None if ends and is_end else token, last)
        was_thinking = reply.reader.thinking
        parts = reply.read(marked, last)
        generation.reasoning_tokens += was_thinking or reply.reader.thinking
        text = self._stops.add(parts.text)
        if self._stops.found and sampling.json_schema is not None:
            problem = "one of them occurs in the JSON, which would not fit its schema if cut there"
            raise InvalidInput(problem, "parameters.stop")
        if self._stops.found:
            return Piece(text, "stop_sequence", token, own, reasoning=parts.reasoning)
        if last or parts.calls:
            text, self._stops.withheld = text + self._stops.withheld, ""
        reason: FinishReason | None = "length" if last else None
        if ends:
            reason = "tool_calls" if reply.reader.count else "eos_token"
        return Piece(text, reason, token, own, reasoning=parts.reasoning, calls=parts.calls)

    def _decode(self, token: int | None, last: bool) -> tuple[str, str]:
        """Return a token's share of the text, and the same with a marker written as its sign."""
        if token in self._reply.signs:
            before, decode = self._text.rest(), self._vocabulary.decode
            self._text = Detokenizer(decode, self.tokens)
            return before + decode([token]), before + self._reply.signs[token]
        own = "" if token is None else self._text.add(token)
        own += self._text.rest() if last else ""
        return own, own
