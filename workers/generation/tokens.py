"""Does the work around a local generator's model: tokenizes prompts, and turns logits to pieces."""

import secrets
from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Protocol

from batchline.core.data.generation import FinishReason, Piece
from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput, ItemError
from workers.generation.generator import Generation, Generator, Prompt, Step, input_name
from workers.generation.sampling import choose, likeliest, log_probabilities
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


class Decoding:
    """Extends one generation token by token. `tokens` starts as those that the text continues."""

    def __init__(
        self, generation: Generation, vocabulary: Vocabulary, tokens: list[int], capacity: int
    ) -> None:
        sampling = generation.sampling
        self.tokens = tokens
        self.max_length = len(tokens) + min(sampling.max_new_tokens, capacity)
        self._generation = generation
        self._vocabulary = vocabulary
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
        self._text = Detokenizer(vocabulary.decode, tokens)
        self._stops = Stops((*sampling.stop, *vocabulary.stop_strings))
        for piece in generation.pieces:
            assert piece.token_id is not None
            self._take(piece.token_id)

    def extend(self, logits: Array) -> None:
        """Add the next token and its piece to the generation, or give it an error."""
        generation, sampling = self._generation, self._generation.sampling
        try:
            # A seed for each position lets another worker go on with the same sample.
            token = choose(logits, sampling, self.tokens, (self._seed, len(self.tokens)))
        except ItemError as error:
            generation.error = error.bare()
            return
        self.add(token, logits)

    def add(self, token: int, logits: Array | None) -> None:
        """Add a chosen token and its piece. `logits` are needed only for log-probabilities."""
        generation, sampling = self._generation, self._generation.sampling
        piece = self._take(token)
        if sampling.logprobs and logits is not None:
            logprobs = log_probabilities(logits)
            piece.logprob = float(logprobs[token])
            piece.top = [
                (self._vocabulary.decode([other]), float(logprobs[other]))
                for other in likeliest(logprobs, sampling.top_logprobs)
            ]
        generation.pieces.append(piece)

    def _take(self, token: int) -> Piece:
        self.tokens.append(token)
        self._generation.generated_tokens += 1
        reason: FinishReason | None = "length" if len(self.tokens) >= self.max_length else None
        if token in self._vocabulary.end_tokens and not self._generation.sampling.ignore_eos:
            reason, own = "eos_token", ""
        else:
            own = self._text.add(token)
        if reason:
            own += self._text.rest()
        text = self._stops.add(own)
        if self._stops.found:
            return Piece(text, "stop_sequence", token, own)
        return Piece(text + self._stops.withheld if reason else text, reason, token, own)


# Whose tokens these are, the position of the first, and the tokens.
Chunk = tuple[Generation, int, list[int]]


class TokenGenerator(Generator):
    """A generator around a local causal model. A subclass implements `forward`.

    `context` is the most tokens that a prompt and its continuation may have together.
    """

    vocabulary: Vocabulary
    context: int

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> Array:
        """Read the chunks into the cache, and return a row of logits for each one's last token."""

    def open(self, generation: Generation) -> None:
        tokens = read_prompt(generation, self.vocabulary, self.context - 1)
        decoding = Decoding(generation, self.vocabulary, tokens, self.context - len(tokens))
        generation.state = decoding
        generation.unread, generation.cache_tokens = len(decoding.tokens), decoding.max_length

    def advance(self, steps: Sequence[Step]) -> None:
        chunks = []
        for generation, count in steps:
            tokens = generation.state.tokens
            start = len(tokens) - generation.unread
            chunks.append((generation, start, tokens[start : start + count]))
        for (generation, count), logits in zip(steps, self.forward(chunks), strict=True):
            if count < generation.unread:
                generation.unread -= count
            else:
                generation.unread = 1
                generation.state.extend(logits)

    def close(self, generation: Generation) -> None:
        generation.state = None
