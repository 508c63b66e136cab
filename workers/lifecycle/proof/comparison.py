"""Compares a model's answers with recorded ones, allowing for rounding and for chance."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workers.lifecycle.inspection.tolerance import beyond_rounding
from workers.lifecycle.proof.answers import Answer, Answers, Output

# A log-probability carries the rounding of logits, which are about this large.
_LOGIT_SIZE = 30
# On another device, near ties may change this share of the classes in a mask.
_TIED_SHARE = 0.01


@dataclass(frozen=True)
class Difference:
    """How one item's answer differs from the recorded one. `output` is None if the item failed."""

    output: str | None
    text: str
    # False if a near tie, or a clock or a database, could explain it.
    certain: bool = True


@dataclass(frozen=True)
class Comparison:
    """The rules by which one version's answers are compared on one device."""

    tolerance: float
    other_device: bool = False
    generates: bool = False
    # Outputs that are not compared.
    ignored: Collection[str] = ()
    # Outputs that are known to change with time.
    changing: Collection[str] = ()
    # Whether the items hold training rows. A difference reaches callers, so it then quotes nothing.
    private: bool = False

    def differences(self, recorded: Answers, answers: Sequence[Answer]) -> list[Difference]:
        """Return how the answers to the recorded items differ, the certain differences first."""
        found: list[Difference] = []
        for then, now in zip(recorded.outputs, answers, strict=True):
            if isinstance(now, str):
                found.append(Difference(None, f"an item fails{self._quoted(now[:200])}"))
            else:
                found += self._of_item(then, now, recorded.noise)
        return sorted(found, key=lambda difference: not difference.certain)

    def compares_any(self, recorded: Answers) -> bool:
        """Return False if no output is recorded, or if each is too random to be compared."""
        return any(self._compared(outputs, recorded.noise) for outputs in recorded.outputs)

    def _quoted(self, detail: str) -> str:
        return "" if self.private else f" ({detail})"

    def _compared(self, outputs: dict[str, Output], noise: dict[str, float]) -> list[str]:
        return [n for n in outputs if n not in self.ignored and noise.get(n) != math.inf]

    def _of_item(
        self, then: dict[str, Output], now: dict[str, Output], noise: dict[str, float]
    ) -> Iterator[Difference]:
        names = self._compared(then, noise)
        if self.generates:
            yield from self._of_tokens(then, now) if "text" in names else ()
            return
        texts = {n: self._of_output(then[n], now.get(n), noise.get(n, 0)) for n in names}
        scores = [name for name in names if then[name].is_float]
        # A label follows scores, and flips if they are nearly tied and move a little.
        may_flip = (self.other_device or any(name in noise for name in scores)) and bool(scores)
        for name, text in texts.items():
            if text:
                tie = name not in scores and (may_flip or self._few_flip(then[name], now.get(name)))
                certain = not (tie or name in self.changing)
                yield Difference(name, f"{name!r} differs{self._quoted(text)}", certain)

    def _of_output(self, then: Output, now: Output | None, noise: float) -> str:
        if now is None:
            return "it is missing"
        if then.shape != now.shape:
            return f"expected shape {list(then.shape)}, got {list(now.shape)}"
        text = beyond_rounding(then.values, now.values, self.tolerance)
        if text and noise:
            expected, got = (output.values.astype(np.float64) for output in (then, now))
            if np.allclose(expected, got, rtol=0, atol=noise, equal_nan=True):
                return ""
        return f"in a summary of it, {text}" if text and then.values.shape != then.shape else text

    def _few_flip(self, then: Output, now: Output | None) -> bool:
        if not self.other_device or now is None or now.shape != then.shape:
            return False
        return bool(np.mean(then.values != now.values) <= _TIED_SHARE)

    def _of_tokens(self, then: dict[str, Output], now: dict[str, Output]) -> Iterator[Difference]:
        """Compare generated text up to its first near tie, after which it may go either way."""
        ours, theirs = (side["token_ids"].values for side in (then, now))
        steps = min(len(ours), len(theirs))
        forks = np.flatnonzero(ours[:steps] != theirs[:steps])
        steps = int(forks[0]) + 1 if forks.size else steps
        expected, got = (side["top_logprobs"].values[:steps] for side in (then, now))
        texts = [side["text"].values.item() for side in (then, now)]
        problem = "expected {!r:.80}, got {!r:.80}".format(*texts)
        bound = _LOGIT_SIZE * self.tolerance
        if not np.allclose(expected, got, rtol=0, atol=bound, equal_nan=True):
            yield Difference("text", f"its tokens have other probabilities ({problem})")
        elif texts[0] != texts[1] and not (forks.size and np.ptp(expected[-1]) <= 2 * bound):
            # A beam search can tie on whole texts, and then pass over the same likeliest token.
            likeliest = {side["top_tokens"].values[steps - 1, 0] for side in (then, now)}
            may_tie = self.other_device and bool(forks.size) and len(likeliest) == 1
            yield Difference("text", f"'text' differs ({problem})", not may_tie)
