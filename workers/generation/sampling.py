"""Chooses the next token of every sequence in a batch at once, on the device of their logits.

A sequence's token depends on no other sequence. Only a few numbers a row leave the device.
"""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.core.data.tensors import Array
from batchline.core.errors import InvalidInput, ItemError, ModelError
from workers.generation.tokens import Decoding, Logprobs

logger = logging.getLogger(__name__)

# The logits, or an array made from them: NumPy's, or a framework's on its device.
Rows = Any


class ArrayLibrary:
    """The operations that NumPy and a framework spell differently. This one is NumPy.

    The sampler takes the others from `module` and from the arrays, where PyTorch has them too.
    """

    module: Any = np

    def put(self, array: Array) -> Rows:
        """Return the array on the device."""
        return array

    def empty(self, rows: int, width: int) -> Rows:
        return np.empty((rows, width), np.float32)

    def largest(self, rows: Rows, count: int) -> tuple[Rows, Rows]:
        """Return each row's `count` largest values, the largest first, and their indexes."""
        indexes = np.argpartition(rows, -count, 1)[:, -count:]
        indexes = np.take_along_axis(indexes, np.argsort(-np.take_along_axis(rows, indexes, 1)), 1)
        return np.take_along_axis(rows, indexes, 1), indexes


class Sampler:
    """Turns rows of FP32 logits into tokens. It never changes the logits."""

    def __init__(self, library: ArrayLibrary | None = None) -> None:
        self._library = library = library or ArrayLibrary()
        self._xp, self._put = library.module, library.put

    def extend(self, decodings: Sequence[Decoding], logits: Rows) -> None:
        """Add a token to each generation from its row, or give it an error.

        If this raises, no generation has changed.
        """
        errors: dict[Decoding, ItemError] = {}
        scores = self._scores(decodings, logits, errors)
        peaks = self._xp.amax(scores, 1)
        # A mask can hide a NaN, which still shows that the model is broken.
        own_peaks = peaks if scores is logits else self._xp.amax(logits, 1)
        for decoding, peak, own in zip(decodings, peaks.tolist(), own_peaks.tolist(), strict=True):
            if not math.isfinite(own):
                errors[decoding] = ModelError("the model's logits are NaN or infinite")
            elif not math.isfinite(peak):
                errors.setdefault(decoding, ModelError("the model rules out every allowed token"))
        good = {row: each for row, each in enumerate(decodings) if each not in errors}
        tokens: dict[int, int] = {}
        drawn = {row: d for row, d in good.items() if d.generation.sampling.temperature}
        seeded = {row: d for row, d in drawn.items() if d.generation.sampling.seed is not None}
        for group in (seeded, {row: d for row, d in drawn.items() if row not in seeded}):
            tokens |= self._sample(group, scores, peaks) if group else {}
        if greedy := [row for row in good if row not in drawn]:
            tokens |= zip(greedy, self._select(scores, greedy).argmax(1).tolist(), strict=True)
        logprobs = self.logprobs(good, logits, tokens)
        for row, decoding in good.items():
            try:
                decoding.add(tokens[row], logprobs.get(row))
            except Exception as error:
                errors[decoding] = _own_error(error)
        for decoding, own_error in errors.items():
            decoding.generation.error = own_error

    def logprobs(
        self, decodings: dict[int, Decoding], logits: Rows, tokens: dict[int, int]
    ) -> dict[int, Logprobs]:
        """Return, by row, the log-probabilities that each generation asks for.

        They are the model's own, before any rule, and kept finite so that JSON can hold them.
        """
        samplings = {row: each.generation.sampling for row, each in decodings.items()}
        counts = {row: each.top_logprobs for row, each in samplings.items() if each.logprobs}
        if not counts:
            return {}
        xp, rows = self._xp, self._select(logits, list(counts))
        rows = rows - xp.amax(rows, 1)[:, None]
        rows -= xp.log(xp.exp(rows).sum(1))[:, None]
        chosen = rows[self._indexes(range(len(counts))), self._indexes([tokens[r] for r in counts])]
        values, others = self._library.largest(rows, min(max(*counts.values(), 1), rows.shape[1]))
        found = (chosen.clip(min=-9999), others, values.clip(min=-9999))
        return {
            row: Logprobs(own, list(zip(ids, top, strict=True))[: counts[row]])
            for row, own, ids, top in zip(counts, *(each.tolist() for each in found), strict=True)
        }

    def _scores(
        self, decodings: Sequence[Decoding], logits: Rows, errors: dict[Decoding, ItemError]
    ) -> Rows:
        """Return the logits after the mask, `logit_bias` and the penalties, in that order."""
        width = logits.shape[1]
        masks: dict[int, Array] = {}
        changes: dict[int, tuple[Array, Array]] = {}
        for row, decoding in enumerate(decodings):
            try:
                if (allowed := decoding.allowed()) is not None:
                    masks[row] = np.unpackbits(allowed.view(np.uint8), None, width, "little")
                if change := _changes(decoding, width):
                    changes[row] = change
            except Exception as error:
                errors[decoding] = _own_error(error)
        if not masks and not changes:
            return logits
        scores = self._library.empty(*logits.shape)
        scores[:] = logits
        if masks:
            allowed = self._put(np.stack(list(masks.values())).view(bool))
            masked = self._xp.where(allowed, self._select(scores, list(masks)), -math.inf)
            scores[self._indexes(list(masks))] = masked
        if changes:
            tokens, amounts = zip(*changes.values(), strict=True)
            rows = np.repeat(list(changes), list(map(len, tokens)))
            places = self._put(rows), self._put(np.concatenate(tokens))
            bias, factor, penalty = self._put(np.concatenate(amounts, axis=1))
            biased = scores[places] + bias
            scores[places] = self._xp.where(biased < 0, biased * factor, biased / factor) - penalty
        return scores

    def _sample(self, decodings: dict[int, Decoding], scores: Rows, peaks: Rows) -> dict[int, int]:
        """Draw a token for each row, after temperature, top_k, top_p and min_p.

        They apply in transformers' order. top_p needs no sort: a token is drawn, and if the
        likelier ones already make up top_p, the draw is repeated among those.

        All the rows have a caller's seed, or none has. What a seed gives must never change, since
        stored examples hold it: it fixes one number for each token, with which the tokens race.
        """
        rows, width = list(decodings), scores.shape[1]
        samplings = [each.generation.sampling for each in decodings.values()]
        # A row is padded to a square, for `_draw`. Its likeliest token's weight is 1.
        side = math.isqrt(width - 1) + 1
        weights = self._library.empty(len(rows), side * side)
        weights[:, width:] = 0
        real = weights[:, :width]
        self._xp.subtract(self._select(scores, rows), self._select(peaks, rows)[:, None], out=real)
        real /= self._column([max(each.temperature, 1e-6) for each in samplings])
        self._xp.exp(real, out=real)
        if ranks := {at: s.top_k for at, s in enumerate(samplings) if 0 < s.top_k < width}:
            largest, _ = self._library.largest(
                self._select(weights, list(ranks)), max(ranks.values())
            )
            least = self._column([0] * len(rows))
            least[self._indexes(list(ranks)), 0] = largest[
                self._indexes(range(len(ranks))), self._indexes(list(ranks.values())) - 1
            ]
            weights *= weights >= least
        nuclei = {at: each.top_p for at, each in enumerate(samplings) if each.top_p < 1}
        totals = weights.sum(1).tolist() if nuclei else []
        if any(each.min_p for each in samplings):
            weights *= weights >= self._column([each.min_p for each in samplings])
        # A seed for each position lets another worker go on with the same sample.
        chances = [np.random.default_rng((d.seed, len(d.tokens))) for d in decodings.values()]
        times = None if samplings[0].seed is None else self._times(chances, side * side)
        tokens: dict[int, int] = {}
        left = list(range(len(rows)))
        while left:
            if times is None:
                drawn = self._draw(weights, side, [chances[at] for at in left])
            else:
                drawn = (weights / self._select(times, left)).argmax(1)
            tokens |= zip([rows[at] for at in left], drawn.tolist(), strict=True)
            if not nuclei:
                break
            weights *= weights > weights[self._indexes(range(len(left))), drawn][:, None]
            again = [
                place
                for place, (at, above) in enumerate(zip(left, weights.sum(1).tolist(), strict=True))
                if at in nuclei and above > 0 and above >= nuclei[at] * totals[at]
            ]
            weights, left = self._select(weights, again), [left[place] for place in again]
        return tokens

    def _draw(self, weights: Rows, side: int, chances: Sequence[np.random.Generator]) -> Rows:
        """Draw a group of `side` tokens from each row by its weight, and then one of its tokens.

        That takes far fewer random numbers than a race of all the tokens.
        """
        times = self._times(chances, 2 * side).reshape(-1, 2, side)
        square = weights.reshape(-1, side, side)
        groups = (square.sum(2) / times[:, 0]).argmax(1)
        within = square[self._indexes(range(len(chances))), groups]
        return groups * side + (within / times[:, 1]).argmax(1)

    def _times(self, chances: Sequence[np.random.Generator], count: int) -> Rows:
        """Return a row of random numbers for each race, which the greatest weight ÷ number wins.

        One number against the running sum would change its pick with the rounding of all the other
        logits, which differs from batch to batch. NumPy makes them, so every device gets the same.
        """
        return self._put(np.array([c.standard_exponential(count) for c in chances], np.float32))

    def _select(self, array: Rows, rows: Sequence[int]) -> Rows:
        """Return these rows, which are in order, and copy nothing if they are all."""
        return array if len(rows) == len(array) else array[self._indexes(rows)]

    def _indexes(self, numbers: Sequence[int]) -> Rows:
        return self._put(np.array(numbers, np.int64))

    def _column(self, numbers: Sequence[float]) -> Rows:
        return self._put(np.array(numbers, np.float32)[:, None])


def _changes(decoding: Decoding, width: int) -> tuple[Array, Array] | None:
    """Return the tokens whose logits a generation changes, or None if it changes none.

    With them come three rows: their bias, their repetition penalty, and their other penalties.
    """
    generation, sampling = decoding.generation, decoding.generation.sampling
    biased = sampling.logit_bias
    # An index outside the logits would break a GPU's context, and with it the whole batch.
    if (stray := next((token for token in biased if not 0 <= token < width), None)) is not None:
        problem = f"the model has no token {stray}; its ids are 0 to {width - 1}"
        raise InvalidInput(problem, "parameters.logit_bias")
    repeats = sampling.repetition_penalty != 1
    counts = Counter[Any]()
    if sampling.presence_penalty or sampling.frequency_penalty:
        counts.update([piece.token_id for piece in generation.pieces])
    if not (biased or repeats or counts):
        return None
    seen = np.array(decoding.tokens if repeats else (), np.int64)
    seen = seen[seen < width]
    tokens = np.union1d(seen, np.array([*biased, *counts], np.int64))
    bias, factor, penalty = amounts = np.zeros((3, len(tokens)), np.float32)
    bias[tokens.searchsorted(list(biased))] = list(biased.values())
    factor[:] = 1
    factor[tokens.searchsorted(seen)] = sampling.repetition_penalty
    penalty[tokens.searchsorted(list(counts))] = [
        sampling.presence_penalty + sampling.frequency_penalty * count for count in counts.values()
    ]
    return tokens, amounts


def _own_error(error: Exception) -> ItemError:
    """Return what one generation's decoding raised, as the error of that generation alone."""
    if isinstance(error, ItemError):
        return error.bare()
    logger.error("could not decode a token", exc_info=error)
    return ModelError(f"could not decode a token: {type(error).__name__}")
