"""Chooses which sequences run in each tick, and how far. It knows no tensors, queues or clock."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from batchline.core.errors import DeadlineExceeded, ItemError
from workers.generation.generator import Generation, Generator, Step

# Entered around each call of the generator, with the generations in it.
Watch = Callable[[Sequence[Generation]], AbstractContextManager[object]]


class Scheduler:
    """Runs generations in order of arrival, as many at once as the generator's cache holds.

    It reserves each sequence's whole cache at the start, so none is ever preempted. `explain` turns
    what the generator raised for one generation alone into that generation's error.
    """

    def __init__(
        self,
        generator: Generator,
        max_sequences: int,
        explain: Callable[[Exception], ItemError],
        watch: Watch = nullcontext,
    ) -> None:
        self.max_sequences = max_sequences
        self.running: list[Generation] = []
        self.waiting: deque[Generation] = deque()
        self._generator = generator
        self._explain = explain
        self._watch = watch

    def __len__(self) -> int:
        return len(self.running) + len(self.waiting)

    def add(self, generation: Generation) -> None:
        """Queue a generation. One that is refused, or has nothing left to do, ends at once."""
        with self._watch([generation]):
            try:
                self._generator.open(generation)
            except Exception as error:
                generation.error = self._explain(error)
                return
        if generation.ended:
            self._generator.close(generation)
        else:
            self.waiting.append(generation)
            self._admit()

    def remove(self, generation: Generation) -> None:
        """Remove a generation and free its cache, whether it has ended or not."""
        for group in (self.running, self.waiting):
            if generation in group:
                group.remove(generation)
                self._generator.close(generation)

    def clear(self) -> None:
        for generation in [*self.running, *self.waiting]:
            self.remove(generation)

    def tick(self, now: float = 0.0) -> None:
        """Advance every running generation, and let go of those that end."""
        for generation in [*self.running, *self.waiting]:
            if now >= generation.deadline:
                generation.error = DeadlineExceeded("no result by the request's deadline")
                self.remove(generation)
        self._admit()
        steps = self._plan()
        if shared := [step for step in steps if not step[0].alone]:
            self._advance(shared)
        for step in steps:
            if step[0].alone:
                self._advance([step])
        for generation, _ in steps:
            if generation.ended:
                self.remove(generation)
        self._admit()

    def _admit(self) -> None:
        free = self._generator.max_cache_tokens - sum([g.cache_tokens for g in self.running])
        while self.waiting and len(self.running) < self.max_sequences:
            free -= self.waiting[0].cache_tokens
            if free < 0:
                break
            self.running.append(self.waiting.popleft())

    def _plan(self) -> list[Step]:
        """Return how many tokens each running generation reads in this tick.

        One that is decoding reads one. Prompts share the prefill evenly, so a short one never waits
        for a long one.
        """
        steps = [(generation, 1) for generation in self.running if generation.unread == 1]
        reading = sorted((g for g in self.running if g.unread > 1), key=lambda g: g.unread)
        left = self._generator.prefill_tokens
        for position, generation in enumerate(reading):
            count = min(generation.unread, max(left // (len(reading) - position), 1))
            steps.append((generation, count))
            left -= count
        return steps

    def _advance(self, steps: Sequence[Step]) -> None:
        with self._watch([generation for generation, _ in steps]):
            try:
                self._generator.advance(steps)
                return
            except Exception as error:
                if len(steps) == 1:
                    steps[0][0].error = self._explain(error)
                    return
        middle = len(steps) // 2
        self._advance(steps[:middle])
        self._advance(steps[middle:])
