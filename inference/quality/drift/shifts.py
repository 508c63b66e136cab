"""Measures how far a share of rows has moved, and how far chance alone could move it.

Every comparison comes down to shares: of the rows below a percentile, in a category, or with a gap.
The size of a change is Cohen's h, the difference between two shares' angles 2·asin(√share). Its
noise is the same for any share, so one threshold serves every kind of column.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from batchline.core.data.tensors import Array

# Cohen's "small" effect. A normal column reaches it by moving a quarter of a standard deviation.
LEAST_SHIFT = 0.2
# How often chance may raise an alarm in a window, over all its columns.
_FALSE_ALARMS = 0.001
# Smaller shares count as this one, so that a few stray rows are no shift.
_LEAST_SHARE = 0.0025

Aspect: TypeAlias = Literal["gaps", "values", "lengths", "categories"]


class Shift(NamedTuple):
    """The largest change in one aspect of a column, and the size above which it is drift."""

    aspect: Aspect
    score: float
    threshold: float


@dataclass(frozen=True)
class Noise:
    """The sampling noise between a reference and a window of these many rows."""

    reference_rows: float
    window_rows: float
    # How many columns are judged together.
    columns: int

    @property
    def variance(self) -> float:
        """Return the variance of h between two samples of the same data."""
        return 1 / self.reference_rows + 1 / self.window_rows

    def angle(self, shares: ArrayLike) -> Array:
        least = max(_LEAST_SHARE, 0.5 / min(self.reference_rows, self.window_rows))
        return np.asarray(2 * np.arcsin(np.sqrt(np.clip(shares, least, 1 - least))))

    def excess(self, shares: ArrayLike, limits: ArrayLike) -> float:
        """Return the largest h by which a share is above its limit, or 0 if none is."""
        return float(np.max(self.angle(shares) - self.angle(limits), initial=0))

    def threshold(self, groups: int) -> float:
        """Return the h that is drift, if it is the largest of that many groups of rows."""
        return max(LEAST_SHIFT, self._deviations(groups) * math.sqrt(self.variance))

    def overall(self, first: Array, second: Array, groups: int) -> float:
        """Return the angle between two whole distributions, on the scale of one group's h.

        That is the Fisher-Rao distance, whose noise is chi-squared. The noise that it has beyond
        that of the largest of `groups` shares is taken off.
        """
        freedom, z = max(len(first) - 1, 1), self._deviations(groups)
        angle = 2 * math.acos(min(float(np.sqrt(first * second).sum()), 1))
        # Wilson and Hilferty's approximation of a quantile of chi-squared.
        chance = freedom * (1 - 2 / (9 * freedom) + z * math.sqrt(2 / (9 * freedom))) ** 3
        return math.sqrt(max(angle**2 - max(chance - z**2, 0) * self.variance, 0))

    def _deviations(self, groups: int) -> float:
        # Bonferroni's correction, for both directions.
        return -NormalDist().inv_cdf(_FALSE_ALARMS / (2 * groups * self.columns))
