"""Chooses one sequence's next token from its logits, independently of all other sequences."""

from collections.abc import Sequence

import numpy as np

from batchline.core.data.tensors import Array
from batchline.core.errors import ItemError, ModelError
from workers.generation.generator import Sampling
from workers.generation.tokens import Decoding, Logprobs


def extend(decoding: Decoding, logits: Array) -> None:
    """Add the next token to a generation, or give it an error."""
    generation, tokens, scores = decoding.generation, decoding.tokens, logits
    try:
        if (allowed := decoding.allowed()) is not None:
            bits = np.unpackbits(allowed.view(np.uint8), count=len(logits), bitorder="little")
            scores = np.where(bits, logits, -np.inf)
        # A seed for each position lets another worker go on with the same sample.
        token = choose(scores, generation.sampling, tokens, (decoding.seed, len(tokens)))
        decoding.add(token, logprobs(logits, token, generation.sampling))
    except ItemError as error:
        generation.error = error.bare()


def logprobs(logits: Array, token: int, sampling: Sampling) -> Logprobs | None:
    if not sampling.logprobs:
        return None
    row = log_probabilities(logits)
    top = [(other, float(row[other])) for other in likeliest(row, sampling.top_logprobs)]
    return Logprobs(float(row[token]), top)


def choose(logits: Array, sampling: Sampling, seen: Sequence[int], seed: Sequence[int]) -> int:
    """Return the next token, after the penalty, temperature, top_k, top_p and min_p.

    They are applied in the order that transformers uses.
    """
    if not np.isfinite(logits.max()):
        raise ModelError("the model's logits are NaN or infinite")
    if (penalty := sampling.repetition_penalty) != 1:
        logits, repeated = logits.copy(), logits[seen]
        logits[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
    if not sampling.temperature:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / max(sampling.temperature, 1e-6))
    if 0 < sampling.top_k < len(weights):
        weights[weights < np.partition(weights, -sampling.top_k)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        ranked = np.sort(weights)[::-1]
        mass = ranked.cumsum(dtype=np.float64)
        weights[weights < ranked[np.searchsorted(mass, sampling.top_p * mass[-1])]] = 0
    if sampling.min_p:
        # The likeliest token's weight is 1.
        weights[weights < sampling.min_p] = 0
    # Each token races with a draw of its own. One draw against the running sum would change its
    # pick with the rounding of all the other logits, which differs from batch to batch.
    draws = np.random.default_rng(seed).standard_exponential(len(weights))
    return int((weights / draws).argmax())


def log_probabilities(logits: Array) -> Array:
    """Return the log-softmax of the model's own logits, kept finite so that JSON can hold it."""
    shifted = logits - logits.max()
    return np.asarray(np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999))


def likeliest(logprobs: Array, count: int) -> list[int]:
    count = min(count, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    return sorted(best, key=lambda token: -logprobs[token])
