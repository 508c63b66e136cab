"""Advances generations with a local causal model, which reads tokens and gives logits."""

from abc import abstractmethod
from collections.abc import Sequence

from batchline.core.data.tensors import Array
from workers.generation.generator import Generation, Generator, Step
from workers.generation.sampling import extend
from workers.generation.tokens import Decoding, Vocabulary, read_prompt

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
                extend(generation.state, logits)

    def close(self, generation: Generation) -> None:
        generation.state = None
