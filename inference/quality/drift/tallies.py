"""Counts one column's logged values, in fixed memory, in the groups that its profile describes."""

import math
import re
from collections import Counter
from typing import Any, Literal, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.client.example.profiles import MAX_LENGTH, MIN_COUNT, rounding_of
from batchline.core.samples.sample import ColumnProfile
from inference.quality.drift.shifts import Aspect, Noise, Shift

DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./-]\d\d?[./-]\d{4}")
# Numbers are also compared in this many ranges, each with an equal share of the reference.
_RANGES = 20
# Of the values that the reference does not list, this many of the commonest are followed.
_FOLLOWED = 100
_BARS, _NEW_BARS = 12, 3


class Bar(TypedDict):
    """A group of values, with its share of the reference and of the logged rows.

    `new` marks a value that only the log names.
    """

    label: str
    reference: float
    logged: float
    new: bool


class SpreadTally:
    """Counts numbers, or lengths, against the reference's quantiles.

    A value counts against a quantile only if it is beyond doubt on one side of it. Ties, rounded
    quantiles and the `precision` of the logged type therefore make no shift.
    """

    def __init__(self, profile: ColumnProfile, precision: float, leeway: float = 0) -> None:
        self.profile = profile
        self.count = 0
        self._aspect: Aspect = "lengths" if profile.measure == "length" else "values"
        quantiles = np.array(profile.quantiles)
        # The least and the greatest say nothing of the next sample's.
        self._levels = np.linspace(0, 1, len(quantiles))[1:-1]
        cuts = quantiles[1:-1]
        blur = 2 * precision * np.abs(cuts) + (cuts[-1] * 1e-6 - cuts[0] * 1e-6)
        blur += max(rounding_of(profile) / 2, leeway)
        self._lows, self._highs = cuts - blur, cuts + blur
        steps = np.linspace(0, 1, _BARS - 1)
        edges = cuts[0] * (1 - steps) + cuts[-1] * steps
        self._edges = np.unique(np.floor(edges) if (cuts % 1 == 0).all() else edges)
        self._ends = self._edges + 2 * precision * np.abs(self._edges)
        self._below, self._up_to = np.zeros((2, len(cuts)), np.int64)
        self._up_to_edges = np.zeros(len(self._edges), np.int64)

    def add(self, values: pa.Array) -> None:
        if self._aspect == "lengths":
            values = _lengths(values)
        numbers = np.sort(values.to_numpy(zero_copy_only=False)).astype(np.float64, copy=False)
        numbers = numbers[np.isfinite(numbers)]
        self.count += len(numbers)
        self._below += numbers.searchsorted(self._lows, "left")
        self._up_to += numbers.searchsorted(self._highs, "right")
        self._up_to_edges += numbers.searchsorted(self._ends, "right")

    def shift(self, noise: Noise) -> Shift:
        below, up_to, levels = self._below / self.count, self._up_to / self.count, self._levels
        step = max((len(levels) + 1) // _RANGES, 1)
        ends = np.arange(step - 1, len(levels), step)
        first, last = ends[:-1], ends[1:]
        widths = levels[last] - levels[first]
        score = max(
            noise.excess(below, levels),
            noise.excess(levels, up_to),
            noise.excess(below[last] - up_to[first], widths),
            noise.excess(widths, up_to[last] - below[first]),
        )
        # Neighbouring percentiles move together, so they count as one group for each range.
        return Shift(self._aspect, score, noise.threshold(2 * len(ends)))

    def bars(self) -> list[Bar]:
        quantiles = self.profile.quantiles
        expected = np.interp(self._ends, quantiles, np.linspace(0, 1, len(quantiles)))
        names = [f"{edge:,.6g}" if abs(edge) >= 1000 else f"{edge:.4g}" for edge in self._edges]
        labels = [*(f"≤ {name}" for name in names), f"> {names[-1]}"]
        before, now = (
            np.diff(shares, prepend=0, append=1)
            for shares in (expected, self._up_to_edges / self.count)
        )
        return [_bar(*each) for each in zip(labels, before, now, strict=True)]


class CategoryTally:
    """Counts each value that the reference lists, and the commonest of the others.

    `kind` says how the logged values are read. `digits` are texts that the reference read as whole
    numbers.
    """

    def __init__(
        self, profile: ColumnProfile, kind: Literal["text", "digits", "number", "boolean"]
    ) -> None:
        self.profile = profile
        self.count = 0
        self._kind = kind
        values = [value for value, _ in profile.top]
        if kind in ("number", "boolean"):
            self._listed = pa.array([float(value) + 0 for value in values], pa.float64())
        else:
            texts = [str(int(value) if kind == "digits" else value) for value in values]
            self._listed = pa.array(texts, pa.large_string())
        self._expected = np.array([count for _, count in profile.top], np.float64)
        self._counts = np.zeros(len(values), np.int64)
        self._others: Counter[Any] = Counter()

    def add(self, values: pa.Array) -> None:
        values = values.cast(self._listed.type, safe=False)
        if self._kind == "digits":
            values = pc.replace_substring_regex(values, r"^0+(\d)", r"\1")
        elif self._kind == "number":
            # This makes -0 the same as 0.
            values = pc.add(values, 0.0)
        positions = pc.index_in(values, self._listed)
        self.count += len(values)
        self._counts += np.bincount(positions.drop_null().to_numpy(), minlength=len(self._counts))
        if not positions.null_count:
            return
        others = values.filter(positions.is_null())
        if self._kind in ("text", "digits"):
            # A profile lists no long text, however common it is.
            others = others.filter(pc.less_equal(pc.utf8_length(others), MAX_LENGTH))
        found, counts = pc.value_counts(others).flatten()
        commonest = np.argsort(counts.to_numpy())[-_FOLLOWED:]
        pairs = zip(*(each.take(commonest).to_pylist() for each in (found, counts)), strict=True)
        self._others.update({value: n for value, n in pairs if not DATE.match(str(value))})
        self._others = Counter(dict(self._others.most_common(_FOLLOWED)))

    def shift(self, noise: Noise) -> Shift:
        expected, rows = self._expected, self.profile.count - self.profile.missing
        unlisted = max(rows - expected.sum(), 0)
        is_full = len(expected) >= max(len(self.profile.quantiles) - 1, 10)
        limit = expected.min() if is_full else MIN_COUNT - 1
        # Values that only just made the list are there by luck, and are rarer than they look.
        lucky = (expected <= limit + 3 * math.sqrt(limit)) & bool(unlisted)
        least = np.maximum(expected - 2 * np.sqrt(expected) * lucky, 0)
        logged = self._counts / self.count
        groups = len(expected) + 2
        common = ~lucky & (expected / rows * self.count >= MIN_COUNT)
        before, now = (
            np.append(shares, max(1 - shares.sum(), 0))
            for shares in (expected[common] / rows, logged[common])
        )
        commonest_other = max(self._others.values(), default=0) / self.count
        score = max(
            noise.excess(
                np.append(logged, logged.sum()), np.append(expected, expected.sum()) / rows
            ),
            noise.excess(np.append(least, least.sum()) / rows, np.append(logged, logged.sum())),
            noise.excess(commonest_other, min(limit, unlisted) / rows),
            # Many small changes can add up, though no one category stands out.
            noise.overall(before, now, groups) if common.sum() > 3 else 0,
        )
        aspect: Aspect = "values" if self._kind == "number" else "categories"
        return Shift(aspect, score, noise.threshold(groups))

    def bars(self) -> list[Bar]:
        before = self._expected / (self.profile.count - self.profile.missing)
        now = self._counts / self.count
        shown = sorted(np.argsort(-np.maximum(before, now), kind="stable")[:_BARS])
        if self._kind != "text":
            shown.sort(key=lambda at: self.profile.top[at][0])
        bars = [_bar(self._label(self._listed[at].as_py()), before[at], now[at]) for at in shown]
        bars += [
            _bar(self._label(value), 0, count / self.count, new=True)
            for value, count in self._others.most_common(_NEW_BARS)
            if count >= max(MIN_COUNT, self.count / 100)
        ]
        rest = _bar(
            "(others)",
            1 - sum(bar["reference"] for bar in bars),
            1 - sum(bar["logged"] for bar in bars),
        )
        return [*bars, rest] if max(rest["reference"], rest["logged"]) > 1e-4 else bars

    def _label(self, value: Any) -> str:
        if self._kind == "boolean":
            return "true" if value else "false"
        return f"{value:.15g}" if self._kind == "number" else str(value)


def _lengths(values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type):
        return pc.list_value_length(values)
    is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
    return pc.utf8_length(values) if is_text else pc.binary_length(values)


def _bar(label: str, reference: float, logged: float, new: bool = False) -> Bar:
    before, now = (round(max(float(share), 0), 6) for share in (reference, logged))
    return {"label": label, "reference": before, "logged": now, "new": new}
