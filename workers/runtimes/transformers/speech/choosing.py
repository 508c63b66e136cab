"""Chooses a window's tokens by Whisper's rules, and splits them into timed phrases."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from batchline.core.data.tensors import Array

# The frames between one time token and the next.
_FRAMES_A_TIME = 2


@dataclass(frozen=True)
class Rules:
    """What a model may say. Its tokens are words, then `end` and other signs, and then times."""

    end: int
    first_time: int
    suppressed: list[int]
    # How many time tokens into its window the first phrase may start.
    latest_start: int | None
    # With those that come before the transcript.
    max_tokens: int


class Attempt:
    """The tokens of one pass over a window, in which each phrase lies between two times.

    `before` is how many tokens the model has read before the first of them.
    """

    def __init__(
        self, rules: Rules, before: int, temperature: float, random: np.random.Generator
    ) -> None:
        self.temperature = temperature
        self.tokens: list[int] = []
        self.ended = False
        self._rules, self._before, self._random = rules, before, random
        self._logprob = 0.0
        self._last_time = rules.first_time - 1

    @property
    def position(self) -> int:
        """Return the position of the last token, which the model has yet to read."""
        return self._before + len(self.tokens) - 1

    @property
    def avg_logprob(self) -> float:
        return self._logprob / (len(self.tokens) + 1)

    def extend(self, logits: Array) -> None:
        """Choose the next token. `logits` is overwritten."""
        rules = self._rules
        self._forbid(logits)
        if not np.isfinite(top := logits.max()):
            raise ArithmeticError("the model's scores are not numbers; try another precision")
        odds = np.exp(logits - top)
        # A time comes next if all times together are likelier than any one word.
        if (total := odds[rules.first_time :].sum()) > odds[: rules.first_time].max():
            logits[: rules.first_time] = -np.inf
        else:
            total = odds.sum()
        scores = logits
        if self.temperature:
            scores = logits + self.temperature * self._random.gumbel(size=len(logits))
        token = int(scores.argmax())
        self._logprob += float(logits[token] - top - np.log(total))
        if token != rules.end:
            self.tokens.append(token)
        self._last_time = max(self._last_time, token)
        self.ended = token == rules.end or self.position + 1 >= rules.max_tokens

    def _forbid(self, logits: Array) -> None:
        rules, tokens, first = self._rules, self.tokens, self._rules.first_time
        logits[rules.suppressed] = logits[rules.end + 1 : first] = -np.inf
        if not tokens:
            logits[:first] = -np.inf
            if rules.latest_start is not None:
                logits[first + rules.latest_start + 1 :] = -np.inf
        elif tokens[-1] < first:
            # A phrase ends later than it starts.
            logits[first : self._last_time + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first:
            # A phrase has just started.
            logits[first:] = -np.inf
        else:
            # A phrase has just ended, and the next one may start at once.
            logits[: rules.end] = logits[first : self._last_time] = -np.inf


class Phrase(NamedTuple):
    """Some of a window's tokens, with their start and end in frames from the window's start."""

    start: int
    end: int
    tokens: list[int]


def split_phrases(tokens: list[int], first_time: int, frames: int) -> tuple[list[Phrase], int]:
    """Return the phrases of a window that has `frames` of sound, and how many frames they cover.

    A last phrase that the window's end cut off is left for the next window.
    """

    def frame(token: int) -> int:
        return (token - first_time) * _FRAMES_A_TIME

    is_time = [token >= first_time for token in tokens]
    cuts = [at + 1 for at, pair in enumerate(pairwise(is_time)) if all(pair)]
    parts = [tokens[start:end] for start, end in pairwise([0, *cuts, len(tokens)])]
    phrases = [
        Phrase(frame(part[0]), frame(part[-1]) if part[-1] >= first_time else frames, part)
        for part in parts
    ]
    if cuts and is_time[-2:] != [False, True] and phrases[-2].end < frames:
        return phrases[:-1], phrases[-2].end
    return phrases, frames
