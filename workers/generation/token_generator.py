"""Advances generations with a local causal model, which reads tokens and gives logits."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property

from workers.generation.generator import Generation, Generator, Step
from workers.generation.prefix_cache import CacheSlots
from workers.generation.sampling import Rows, Sampler
from workers.generation.tokens import Decoding, Vocabulary, read_prompt

# Whose tokens these are, the position of the first, and the tokens.
Chunk = tuple[Generation, int, list[int]]


class TokenGenerator(Generator):
    """A generator around a local causal model. A subclass implements `forward`.

    `context` is the most tokens that a prompt and its continuation may have together. A subclass
    that keeps each token where `slots.take` says may set `caches_prefixes`.
    """

    vocabulary: Vocabulary
    context: int
    caches_prefixes = False
    sampler = Sampler()

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> Rows:
        """Read the chunks into the cache, and return a row of logits for each one's last token."""

    @cached_property
    def slots(self) -> CacheSlots:
        return CacheSlots(self.max_cache_tokens, self.can_spare)

    def can_spare(self, slots: int) -> bool:
        """Return whether the cache may grow by so many slots only to keep prefixes."""
        return True

    def open(self, generation: Generation) -> None:
        tokens = read_prompt(generation, self.vocabulary, self.context - 1)
        decoding = Decoding(generation, self.vocabulary, tokens, self.context - len(tokens))
        generation.state = decoding
        generation.unread, generation.cache_tokens = len(decoding.tokens), decoding.max_length
        owner = generation.owner if self.caches_prefixes else ""
        self.slots.open(generation, decoding.tokens, owner)

    def advance(self, steps: Sequence[Step]) -> None:
        chunks = []
        for generation, count in self._readers(steps).items():
            tokens = generation.state.tokens
            start = len(tokens) - generation.unread
            chunks.append((generation, start, tokens[start : start + count]))
        logits = self.forward(chunks)
        ready = {row: g.state for row, (g, _, new) in enumerate(chunks) if len(new) == g.unread}
        if ready:
            rows = logits if len(ready) == len(chunks) else logits[list(ready)]
            self.sampler.extend(list(ready.values()), rows)
        for generation, start, new in chunks:
            generation.unread = max(generation.unread - len(new), 1)
            self.slots.share(generation, start + len(new))

    def close(self, generation: Generation) -> None:
        generation.state = None
        self.slots.close(generation)

    def _readers(self, steps: Sequence[Step]) -> dict[Generation, int]:
        """Skip the tokens that are cached, and return how many each generation now reads.

        Of those that are about to read the same block, the first reads for all, and takes their
        counts. The others find the block in the cache at their next step. What a generation has
        skipped stays skipped if the step then fails, and its next count is cut to what is left.
        """
        counts: dict[Generation, int] = {}
        readers: dict[Hashable, Generation] = {}
        for generation, count in steps:
            read = len(generation.state.tokens) - generation.unread
            if (cached := self.slots.reuse(generation)) > read:
                generation.unread -= cached - read
                generation.cached_tokens += max(min(cached, generation.prompt_tokens) - read, 0)
            reader = readers.setdefault(self.slots.awaited(generation) or generation, generation)
            counts[reader] = counts.get(reader, 0) + count
        return counts
