"""Compares a candidate's answers with the original's, and says whether it may be served."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from batchline.core.data.tensors import FLOATS, Array, Tensors
from batchline.core.formatting import percent
from batchline.core.optimization import Deviation
from batchline.core.versions import TABLE_RUNTIMES, Version
from workers.lifecycle.inspection.tolerance import beyond_rounding, tolerance_for
from workers.optimization.baseline import Answered
from workers.optimization.data import name_rows
from workers.optimization.rows import DATA

# Different items, of which those for a candidate that changes answers must be real.
MIN_ITEMS, MIN_REAL_ITEMS = 8, 32
# Past any of these on real rows, a candidate is broken and not merely lossy.
MAX_CHANGED_LABELS = 0.02
MIN_MEAN_COSINE, MIN_COSINE = 0.99, 0.9
# The root mean square of an output's errors, as a share of its values or of their spread.
MAX_ERROR, MAX_EMBEDDING_ERROR = 0.05, 0.2

_EMBEDDING = re.compile("embed|hidden_state|pooler_output", re.IGNORECASE)
_SCORES = ("logits", "probabilities", "probs", "scores")
# `beyond_rounding` treats smaller values as if they were this large.
_FLOOR = 0.1


@dataclass(frozen=True)
class _Scale:
    """How large an output's values are, and how far apart they lie between items."""

    largest: float
    spread: float
    # Their root mean square, or their standard deviation if they are no shares or embeddings.
    usual: float
    # The largest of each element, if it is a table model's vector.
    by_column: Array | None = None


@dataclass
class _Tally:
    """The differences on the real rows, or on the made-up ones."""

    deviation: Deviation = field(default_factory=Deviation)
    cosines: list[float] = field(default_factory=list)
    # By output: the mean squared error of each item.
    errors: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def result(self) -> Deviation | None:
        if self.cosines:
            self.deviation.mean_cosine = float(np.mean(self.cosines))
            self.deviation.least_cosine = min(self.cosines)
        return self.deviation if self.deviation.items else None


@dataclass(frozen=True)
class Checked:
    """How a candidate's answers differ. `fault` is why it cannot serve even with loss allowed."""

    real: Deviation | None
    made_up: Deviation | None
    # Where it first differs beyond rounding, or "" if it is exact.
    inexact: str
    fault: str
    # False if it fails other items than the original does, so that timing it means nothing.
    fails_alike: bool
    # On how many of a network's probes it is far off. Those are ordinary items of other sizes.
    far_off: int


class Checker:
    """The rules by which candidates are compared with one original's answers."""

    def __init__(self, version: Version, device: str, batches: Sequence[Answered]) -> None:
        self._batches = batches
        self._tolerance = tolerance_for(version.config, device)
        self._is_table = version.config.runtime in TABLE_RUNTIMES
        outputs = version.signature.all_outputs
        floats = [spec for spec in outputs if spec.datatype in FLOATS]
        vectors = [spec for spec in floats if spec.shape]
        self._embeddings = {spec.name for spec in vectors if _EMBEDDING.search(spec.name)}
        # Where no output is a label, the likeliest class stands for it.
        scores = {spec.name for spec in vectors if spec.classes or spec.name.lower() in _SCORES}
        self._scores = scores if len(floats) == len(outputs) else set()
        self._scales = {spec.name: self._scale_of(spec.name) for spec in floats}

    def check(self, answers: Sequence[Sequence[Tensors | None]]) -> Checked:
        """Compare a candidate's outputs for each batch, in which None is an item that failed."""
        tallies = {True: _Tally(), False: _Tally()}
        # The items of each kind of difference, by their source.
        found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        far_off = 0
        for batch, outputs in zip(self._batches, answers, strict=True):
            for number, then, now in zip(batch.numbers, batch.outputs, outputs, strict=True):
                if then is not None and now is not None:
                    kind = self._compare(then, now, tallies[batch.rows.real])
                    if kind and batch.rows.probing and not self._is_table:
                        far_off += self._is_far_off(then, now)
                else:
                    kind = "" if then is now else "answers" if then is None else "fails"
                if kind:
                    found[kind][batch.rows.source].append(number)
        real, made_up = tallies[True].result(), tallies[False].result()
        faults = [
            text.format(_where(found[kind]))
            for kind, text in (
                ("fails", "it fails where the original answers: {}"),
                ("answers", "it answers where the original fails: {}"),
                ("not finite", "it differs in NaN or infinities: {}"),
            )
            if kind in found
        ]
        changes = [
            f"it changes {kind}: {_where(found[kind])}"
            for kind in ("labels", "outputs beyond rounding")
            if kind in found
        ]
        fault = next(iter(faults), "") or (self._too_lossy(tallies[True]) if changes else "")
        fails_alike = not found.keys() & {"fails", "answers"}
        inexact = next(iter(faults + changes), "")
        return Checked(real, made_up, inexact, fault, fails_alike, far_off)

    def _is_far_off(self, then: Tensors, now: Tensors) -> bool:
        # Rounding can flip a label, so labels count only where there are no floats.
        names = self._scales or then
        return any(beyond_rounding(then.get(name), now.get(name), MAX_ERROR) for name in names)

    def _compare(self, then: Tensors, now: Tensors, tally: _Tally) -> str:
        """Add an item to the tally, and return the worst kind of difference that it shows."""
        relabelled, moved, not_finite = then.keys() != now.keys(), False, False
        for name in then.keys() & now.keys():
            expected, got = then[name], now[name]
            if expected.shape != got.shape or name not in self._scales:
                relabelled |= not np.array_equal(expected, got)
                continue
            ours, theirs = expected.astype(np.float64), got.astype(np.float64)
            if not (finite := np.isfinite(ours) & np.isfinite(theirs)).all():
                not_finite |= not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True)
                ours, theirs = np.where(finite, ours, 0), np.where(finite, theirs, 0)
            if ours.size and self._moved(name, ours, theirs, expected.dtype, tally):
                moved = True
                if name in self._scores:
                    relabelled |= bool((ours.argmax(-1) != theirs.argmax(-1)).any())
        tally.deviation.items += 1
        tally.deviation.labels_changed += relabelled
        tally.deviation.changed += relabelled or moved or not_finite
        kinds = {"not finite": not_finite, "labels": relabelled, "outputs beyond rounding": moved}
        return next((kind for kind, shown in kinds.items() if shown), "")

    def _moved(self, name: str, ours: Array, theirs: Array, dtype: object, tally: _Tally) -> bool:
        """Add one output of floats to the tally, and return whether it moved beyond rounding."""
        with np.errstate(over="ignore"):
            errors = np.abs(ours - theirs)
            tally.errors[name].append(float(np.mean(errors**2)))
        largest = min(float(errors.max()), float(np.finfo(np.float64).max))
        tally.deviation.largest = max(tally.deviation.largest, largest)
        if name in self._embeddings:
            tally.cosines.append(_cosine(ours.ravel(), theirs.ravel()))
        scale = self._scales[name]
        if self._is_table and scale.spread:
            # For answers as large as timestamps, the usual tolerance would let any pass.
            rounding = (1e-9 if dtype == np.float64 else 1e-5) * np.abs(ours).max()
            if largest > scale.spread / 100 + rounding:
                return True
        # So it would for tiny ones.
        unit = min(scale.largest / _FLOOR, 1) or 1
        if largest <= self._tolerance * _FLOOR * unit:
            return False
        if scale.by_column is not None and scale.by_column.shape == ours.shape:
            # One target may be a price and the next a rate, which the price's rounding would hide.
            sizes = np.maximum(np.abs(ours), np.maximum(scale.by_column, _FLOOR * unit))
            if (errors > self._tolerance * sizes).any():
                return True
        return bool(beyond_rounding(ours / unit, theirs / unit, self._tolerance))

    def _too_lossy(self, tally: _Tally) -> str:
        """Return the bound that the loss on real rows passes, if any."""
        loss = tally.deviation
        if loss.labels_changed > MAX_CHANGED_LABELS * loss.items:
            return f"it changes over {percent(MAX_CHANGED_LABELS)} of the real rows' labels"
        if loss.mean_cosine is not None and loss.mean_cosine < MIN_MEAN_COSINE:
            return f"its mean cosine is under {MIN_MEAN_COSINE}"
        if loss.least_cosine is not None and loss.least_cosine < MIN_COSINE:
            return f"its least cosine is under {MIN_COSINE}"
        for name, errors in tally.errors.items() if loss.changed else ():
            bound = MAX_EMBEDDING_ERROR if name in self._embeddings else MAX_ERROR
            if np.sqrt(np.mean(errors)) > bound * self._scales[name].usual:
                return f"its error in {name!r} is over {percent(bound)}"
        return ""

    def _scale_of(self, name: str) -> _Scale:
        """Measure an output on the real rows or, if they are few, on all."""
        found = [
            (batch.rows.real, row[name])
            for batch in self._batches
            for row in batch.outputs
            if row and name in row
        ]
        real = [array for is_real, array in found if is_real]
        arrays = real if len(real) >= MIN_ITEMS else [array for _, array in found]
        values = np.concatenate([np.zeros(0), *(array.ravel() for array in arrays)])
        if not (values := values[np.isfinite(values)]).size:
            return _Scale(0, 0, 0)
        uncentred = name in self._embeddings or 0 <= values.min() <= values.max() <= 1
        by_column = None
        if self._is_table and len({array.shape for array in arrays}) == 1:
            by_column = np.abs(arrays).max(0, initial=0, where=np.isfinite(arrays))
        with np.errstate(over="ignore", invalid="ignore"):
            usual = np.sqrt(np.mean(values**2)) if uncentred else values.std()
            largest, spread = float(np.abs(values).max()), float(np.ptp(values))
            return _Scale(largest, spread, float(usual), by_column)


def _cosine(ours: Array, theirs: Array) -> float:
    norms = np.linalg.norm(ours) * np.linalg.norm(theirs)
    return min(float(ours @ theirs / norms), 1) if norms else float((ours == theirs).all())


def _where(numbers: dict[str, list[int]]) -> str:
    """Say which items are meant: those of the data by their numbers, and others by their count."""
    return "; ".join(
        f"row{'s' * (len(rows) > 1)} {name_rows(dict.fromkeys(rows, ''))} of {source}"
        if source == DATA
        else f"{len(rows):,} of {source}"
        for source, rows in numbers.items()
    )
