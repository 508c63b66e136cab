"""Computes the summary statistics of an example's columns, which give away no rare value."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.client.example.columns import Column
from batchline.core.data.tensors import FLOATS, Array
from batchline.core.samples.sample import ColumnProfile

# A value is listed only if this many rows have it, and a text only up to this length.
MIN_COUNT, MAX_LENGTH = 5, 80
_MAX_TOP = 100
# A longer vector gets one profile for all its elements.
_MAX_ELEMENTS = 1024
# Of many profiles, each has deciles in place of percentiles and fewer top values.
_MANY, _TOO_MANY = 1024, 10_000


def profile_columns(columns: Sequence[Column]) -> dict[str, tuple[ColumnProfile, ...]]:
    """Return each column's profile, or one for each element if it holds short vectors."""
    count = sum(column.spec.shape[0] if _by_element(column) else 1 for column in columns)
    if count > _TOO_MANY:
        return {}
    return {c.spec.name: _profiles(c, 100 if count <= _MANY else 10) for c in columns}


def rounding_of(profile: ColumnProfile) -> float:
    """Return the step to which a profile's quantiles may have been rounded, or 0 if to none."""
    quantiles = profile.quantiles
    repeats = profile.distinct * MIN_COUNT <= profile.count - profile.missing
    if profile.measure != "value" or repeats or not quantiles:
        return 0
    # Rounding may have narrowed the range a little.
    half = (quantiles[-1] / 2 - quantiles[0] / 2) * 1.01
    widest = math.floor(math.log10(half)) - 2 if half > 0 else 0
    steps = (10.0**power for power in (widest, widest - 1) if power > 0)
    return next((step for step in steps if all(each % step == 0 for each in quantiles)), 0)


def _by_element(column: Column) -> bool:
    shape = column.spec.shape
    return column.measure == "value" and len(shape) == 1 and shape[0] <= _MAX_ELEMENTS


def _profiles(column: Column, steps: int) -> tuple[ColumnProfile, ...]:
    spec, measures = column.spec, column.measures
    if column.measure == "value" and spec.shape:
        assert measures is not None
        parts = list(measures.T) if _by_element(column) else [measures.ravel()]
        return tuple(_of_numbers(part, spec.datatype not in FLOATS, steps) for part in parts)
    if column.measure == "value" and spec.datatype != "BOOL":
        assert measures is not None
        return (_of_numbers(measures, spec.datatype not in FLOATS, steps),)
    counts: Counter[Any] = Counter() if spec.shape else column.counts
    listable = spec.datatype in ("STRING", "BOOL")
    spread = {} if measures is None else _spread(measures, steps)
    top = _top(counts.most_common(min(steps, _MAX_TOP))) if listable else ()
    missing = int(column.missing.sum())
    profile = ColumnProfile(
        len(column.missing), missing, len(counts), column.measure, top=top, **spread
    )
    return (profile,)


def _of_numbers(numbers: Array, whole: bool, steps: int) -> ColumnProfile:
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[: min(steps, _MAX_TOP)]
    top = _top([((int if whole else float)(values[at]), int(counts[at])) for at in commonest])
    spread = _spread(numbers, steps)
    if len(values) > 1 and len(values) * MIN_COUNT > counts.sum() and (values % 1 == 0).all():
        # These may be ids, so no quantile is more exact than a thousandth of their range.
        digits = 2 - math.floor(math.log10(values[-1] / 2 - values[0] / 2))
        spread["quantiles"] = tuple(round(each, digits) for each in spread["quantiles"])
    missing = int(np.isnan(numbers).sum())
    return ColumnProfile(len(numbers), missing, len(values), "value", top=top, **spread)


def _spread(measures: Array, steps: int) -> dict[str, Any]:
    finite = measures[np.isfinite(measures)]
    if not finite.size:
        return {}
    with np.errstate(over="ignore", invalid="ignore"):
        moments = {"mean": float(finite.mean()), "std": float(finite.std())}
    quantiles = np.quantile(finite, np.linspace(0, 1, steps + 1), method="nearest")
    # JSON has no infinity, which the largest floats add up to.
    kept = {name: value for name, value in moments.items() if math.isfinite(value)}
    return {"quantiles": tuple(quantiles.tolist()), **kept}


def _top(commonest: Sequence[tuple[Any, int]]) -> tuple[tuple[Any, int], ...]:
    return tuple(
        (value, count)
        for value, count in commonest
        if count >= MIN_COUNT and len(str(value)) <= MAX_LENGTH
    )
