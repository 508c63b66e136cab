"""Chooses what to compare in each input and output, and compares batches of logged values."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data.datetimes import NAT
from batchline.core.data.signature import TensorSpec
from batchline.core.data.tensors import FLOATS, TEXTS
from batchline.core.samples.sample import ColumnProfile
from inference.jobs.readers.keeping import is_id_name
from inference.quality.drift.profiles import as_compared
from inference.quality.drift.shifts import Noise, Shift
from inference.quality.drift.tallies import DATE, Bar, CategoryTally, SpreadTally

Side: TypeAlias = Literal["input", "output"]
Tally: TypeAlias = SpreadTally | CategoryTally

# With fewer values than this on either side, nothing can be told.
MIN_VALUES = 30
# A library and the server may differ by FP32's rounding, whatever the datatype.
_PRECISIONS, _FP32 = {"FP16": 2.0**-10, "BF16": 2.0**-7}, 2.0**-23
# Of the elements of a large tensor, about this many are counted in each batch.
_MAX_ELEMENTS = 2**18
_TIME_NAME = re.compile(r"(?i)time|date|epoch|created|updated|(^|[\W_])(ts|dt|at|day)$")
_FEW_VALUES, _MANY_VALUES = 30, 100
# Serial numbers in texts may gain this many digits.
_SERIAL_DIGITS = 4
# Gaps are one more test of each column, so they get a small part of its chance of a false alarm.
_GAP_GROUPS = 10


class ColumnComparison:
    """Compares one logged column, or one element of a vector, with its profile."""

    def __init__(self, name: str, side: Side, spec: TensorSpec, profile: ColumnProfile) -> None:
        self.name, self.side, self.profile = name, side, profile
        self.rows = 0
        self._values = self._gaps = 0
        # The server refuses or fills any other gap, so the log has none.
        holds_gaps = spec.datatype in (*FLOATS, "DATETIME") or _may_be_absent(spec)
        self._takes_gaps = holds_gaps and spec.default is None
        # Why its values are not compared, if that is so.
        self.note = _why_not_compared(name, spec, profile) if side == "input" else ""
        self._tallies = [] if self.note else list(_tallies(spec, profile))
        if not (self.note or self._tallies):
            self.note = "the reference has no statistics that suit its type"

    def add(self, values: pa.Array, rows: int) -> None:
        """Count the values of `rows` rows. Nulls and NaN are gaps."""
        gaps = pc.is_null(values, nan_is_null=True)
        present = values.filter(pc.invert(gaps)) if gaps.true_count else values
        self.rows += rows
        self._values += len(values)
        self._gaps += gaps.true_count
        for tally in self._tallies if len(present) else ():
            tally.add(present)

    @property
    def gaps(self) -> tuple[float, float]:
        """Return the share of gaps in the reference, and in the logged rows."""
        profile = self.profile
        return profile.missing / max(profile.count, 1), self._gaps / max(self._values, 1)

    def shift(self, columns: int) -> Shift | None:
        """Return the shift that is largest for its threshold, or None if there are too few rows.

        `columns` is how many are judged together.
        """
        rows, (before, now) = self.profile.count, self.gaps
        if min(rows, self.rows) < MIN_VALUES:
            return None
        noise = Noise(rows, self.rows, columns)
        moved = max(noise.excess(before, now), noise.excess(now, before))
        shifts = []
        for tally in self._tallies:
            present = rows * (1 - before), self.rows * tally.count / self._values
            if min(present) >= MIN_VALUES - 1e-6:
                shifts.append(tally.shift(Noise(*present, columns)))
        shifts.append(Shift("gaps", moved * self._takes_gaps, noise.threshold(_GAP_GROUPS)))
        return max(shifts, key=lambda shift: shift.score / shift.threshold)

    def bars(self, shift: Shift | None) -> tuple[str, list[Bar]]:
        """Return both distributions, and what they are of: values, lengths or categories."""
        counted = [tally for tally in self._tallies if tally.count]
        if not counted:
            return "", []
        aspect = shift.aspect if shift and shift.score > shift.threshold else ""
        listed = sum(count for _, count in self.profile.top[:12])
        few = listed >= 0.8 * (self.profile.count - self.profile.missing)
        by_category = few or (aspect == "categories" and self.profile.measure == "length")
        tally = counted[-1 if by_category else 0]
        if isinstance(tally, CategoryTally):
            return "categories", tally.bars()
        return "lengths" if self.profile.measure == "length" else "values", tally.bars()


class TensorComparison:
    """Compares one input or output with its profiles: one for each element, or one for all."""

    def __init__(self, spec: TensorSpec, side: Side, profiles: Sequence[ColumnProfile]) -> None:
        self.spec, self.side = spec, side
        self._holds_numbers = bool(spec.shape) and profiles[0].measure == "value"
        self.columns = [
            ColumnComparison(name, side, spec, profile)
            for name, profile in zip(_names(spec, side, len(profiles)), profiles, strict=True)
        ]

    def add(self, cells: pa.Array) -> None:
        """Count a batch of the log's cells."""
        cells = as_compared(self.spec, cells)
        if self.side == "output" or not _may_be_absent(self.spec):
            # Such a null is no gap: the tensor was not asked for, or not logged.
            cells = cells.drop_null()
        if self.spec.datatype == "DATETIME" and not self.spec.shape:
            cells = pc.if_else(pc.equal(cells, NAT), None, cells)
        if not self._holds_numbers:
            self.columns[0].add(cells, len(cells))
            return
        width, given = len(self.columns), cells.drop_null()
        if width > 1 and -1 in self.spec.shape:
            # The reference's rows all had one length, which the signature does not demand.
            given = given.filter(pc.equal(pc.list_value_length(given), width))
        numbers = pc.list_flatten(given, recursive=True).to_numpy(zero_copy_only=False)
        if width == 1 and len(numbers) > max(len(given), _MAX_ELEMENTS):
            numbers = np.random.default_rng(0).choice(numbers, _MAX_ELEMENTS)
        elements = np.ascontiguousarray(numbers.reshape(-1, width).T)
        for column, element in zip(self.columns, map(pa.array, elements), strict=True):
            values = pa.concat_arrays([element, pa.nulls(cells.null_count, element.type)])
            column.add(values, len(given) + cells.null_count)


def _may_be_absent(spec: TensorSpec) -> bool:
    return spec.nullable or spec.optional


def _names(spec: TensorSpec, side: Side, count: int) -> list[str]:
    if side == "input" and len(spec.columns) == count:
        return list(spec.columns)
    if count == 1:
        return [spec.name]
    labels = next((own for own in (spec.classes, spec.columns) if len(own) == count), range(count))
    return [f"{spec.name}[{label}]" for label in labels]


def _why_not_compared(name: str, spec: TensorSpec, profile: ColumnProfile) -> str:
    """Return why an input's values cannot be compared, or "" if they can."""
    rows, quantiles = profile.count - profile.missing, profile.quantiles
    is_number = profile.measure == "value" and bool(quantiles)
    dated = [bool(DATE.match(str(value))) for value, _ in profile.top]
    # A number of seconds since 1970, or a day such as 20240301.
    stamped = is_number and quantiles[0] >= 1e7 and _TIME_NAME.search(name)
    if (
        spec.datatype == "DATETIME"
        or profile.measure == "time"
        or stamped
        or (dated and all(dated))
    ):
        return "it holds dates or times"
    if spec.default is not None and profile.missing:
        return "its default stands for the reference's gaps"
    many = profile.distinct > min(_MANY_VALUES, rows / 2)
    whole = is_number and all(each % 1 == 0 for each in quantiles)
    if many and is_id_name(name) and (whole or not is_number):
        return "it holds ids"
    if whole and profile.distinct == rows:
        # Among measurements in this range, chance would have repeated several.
        span = 2 * (quantiles[len(quantiles) * 3 // 4] - quantiles[len(quantiles) // 4])
        if rows**2 > 16 * span:
            return "it holds ids"
    return ""


def _tallies(spec: TensorSpec, profile: ColumnProfile) -> Iterator[Tally]:
    """Yield the tallies that suit a column: that of its spread first, if it has one."""
    rows, quantiles = profile.count - profile.missing, profile.quantiles
    if len(quantiles) < 3:
        return
    precision = _PRECISIONS.get(spec.datatype, _FP32)
    values = [value for value, _ in profile.top]
    if profile.measure == "length" and (spec.shape or spec.datatype in ("STRING", "BYTES")):
        serial = profile.distinct == rows and quantiles[-2] - quantiles[1] <= 2
        if sum(count for _, count in profile.top) < 0.9 * rows:
            yield SpreadTally(profile, 0, leeway=_SERIAL_DIGITS * serial)
        if spec.datatype == "STRING" and not spec.shape:
            yield CategoryTally(profile, "text")
    elif profile.measure == "value":
        whole = all(not isinstance(v, str) and v % 1 == 0 for v in (*quantiles, *values))
        if spec.datatype in TEXTS:
            if whole and spec.datatype == "STRING" and not any(type(v) is bool for v in values):
                yield CategoryTally(profile, "digits")
            return
        is_boolean = spec.datatype == "BOOL" or any(type(value) is bool for value in values)
        exact = spec.datatype not in FLOATS or spec.datatype == "FP64"
        countable = whole and (exact or max(map(abs, quantiles)) * precision < 1)
        coded = countable and (is_boolean or spec.categorical or spec.classes)
        if not coded:
            yield SpreadTally(profile, precision)
        # Among many numbers, it is a small change if each becomes its neighbour.
        if coded or (countable and values and profile.distinct <= _FEW_VALUES):
            yield CategoryTally(profile, "boolean" if is_boolean else "number")
