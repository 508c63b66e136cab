"""Turns a generation's prompt into tokens, and the tokens chosen for it into pieces."""

import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from batchline.core.data.generation import FinishReason, Piece
from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput
from workers.generation.generator import Generation, Prompt, input_name
from workers.generation.text import Detokenizer, Stops

# Far above any real text, and low enough that no prompt takes long to split into tokens.
_MAX_CHARACTERS_A_TOKEN = 32


class Vocabulary(Protocol):
    """A model's tokenizer, with the tokens and texts that end a generation."""

    end_tokens: Collection[int]
    # Texts that end every generation, beside an item's own.
    stop_strings: Sequence[str]

    def encode(self, prompt: Prompt) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the tokens' text, without special tokens."""


def read_prompt(generation: Generation, vocabulary: Vocabulary, limit: int) -> list[int]:
    """Return the prompt's tokens. Raise InvalidInput if there are none, or more than `limit`."""
    prompt, name = generation.prompt, input_name(generation.prompt)
    texts = [prompt] if isinstance(prompt, str) else [t for m in prompt for t in m.values()]
    size = sum(map(len, texts)) + len(texts)
    if size > limit * _MAX_CHARACTERS_A_TOKEN:
        raise InvalidInput(f"it has about {size} characters; the context fits {limit} tokens", name)
    tokens = vocabulary.encode(prompt)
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
        self._stops = Stops((*sampling.stop, *vocabulary.stop_strings))
        for piece in generation.pieces:
            assert piece.token_id is not None
            self._take(piece.token_id)

    def allowed(self) -> Array | None:
        """Return the tokens that may come next, or None if any may.

        They are a row of int32 in which token i is bit i % 32 of word i // 32.
        """
        return None

    def add(self, token: int, logprobs: Logprobs | None = None) -> None:
        """Add a chosen token and its piece to the generation."""
        piece = self._take(token)
        if logprobs:
            piece.logprob = logprobs.chosen
            piece.top = [(self._vocabulary.decode([other]), value) for other, value in logprobs.top]
        self.generation.pieces.append(piece)

    def _take(self, token: int) -> Piece:
        self.tokens.append(token)
        self.generation.generated_tokens += 1
        reason: FinishReason | None = "length" if len(self.tokens) >= self.max_length else None
        if token in self._vocabulary.end_tokens and not self.generation.sampling.ignore_eos:
            reason, own = "eos_token", ""
        else:
            own = self._text.add(token)
        if reason:
            own += self._text.rest()
        text = self._stops.add(own)
        if self._stops.found:
            return Piece(text, "stop_sequence", token, own)
        return Piece(text + self._stops.withheld if reason else text, reason, token, own)
