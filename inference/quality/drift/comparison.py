"""Compares tables of logged rows with a reference, and judges each column."""

from collections.abc import Collection, Sequence
from typing import NotRequired, TypedDict

import pyarrow as pa

from batchline.core.data.signature import Signature, TensorSpec
from inference.quality.drift.columns import ColumnComparison, Side, TensorComparison
from inference.quality.drift.profiles import Profiles, ReferenceProfiles, compared_outputs
from inference.quality.drift.shifts import Aspect
from inference.quality.drift.tallies import Bar

# With fewer logged rows than this, no column is judged.
MIN_ROWS = 100
# A column that has drifted counts as such until its score is below this part of its threshold.
_RELEASE = 0.75


class Distribution(TypedDict):
    """A column's distribution in the reference and in the log.

    `of` is `values`, `lengths` or `categories`, or empty if only the gaps are compared. `gaps` has
    their share in each.
    """

    of: str
    bars: list[Bar]
    gaps: list[float]


class ColumnDrift(TypedDict):
    """How far one column has moved. It has drifted if its `score` is above its `threshold`.

    Both are null if it has too few rows to tell. `aspect` is what has moved most.
    """

    name: str
    side: Side
    score: float | None
    threshold: float | None
    drifted: bool
    aspect: Aspect | None
    rows: int
    note: str
    distribution: NotRequired[Distribution]


class Comparison:
    """Counts logged rows against a version's reference, in memory that does not grow with them.

    `unlogged` names the inputs that the log leaves out.
    """

    def __init__(
        self, signature: Signature, reference: ReferenceProfiles, unlogged: Collection[str] = ()
    ) -> None:
        self.rows = 0
        inputs = [s for s in signature.inputs if not s.ignored and s.name not in unlogged]
        sides: list[tuple[Side, Sequence[TensorSpec], Profiles]] = [
            ("input", inputs, reference.inputs),
            ("output", compared_outputs(signature), reference.outputs),
        ]
        # By the names of the log's columns.
        self.tensors = {
            f"{side}.{spec.name}": TensorComparison(spec, side, profiles[spec.name])
            for side, specs, profiles in sides
            for spec in specs
            if profiles.get(spec.name)
        }
        self.columns: dict[str, ColumnComparison] = {}
        for tensor in self.tensors.values():
            for column in tensor.columns:
                name = column.name
                while name in self.columns:
                    name = f"{column.side}.{name}"
                self.columns[name] = column

    def add(self, table: pa.Table) -> None:
        """Count a table that has a column for each of `tensors`."""
        self.rows += len(table)
        for name, tensor in self.tensors.items():
            tensor.add(table[name].combine_chunks())

    def judge(
        self, drifting: Collection[str] = (), ignored: Collection[str] = (), details: bool = False
    ) -> list[ColumnDrift]:
        """Return each column's verdict, with its distributions if `details` are asked for.

        `drifting` names those that had drifted at the last check.
        """
        verdicts = []
        for name, column in self.columns.items():
            shift = column.shift(len(self.columns)) if self.rows >= MIN_ROWS else None
            limit = shift.threshold * (_RELEASE if name in drifting else 1) if shift else 0
            note = f"only its gaps are compared: {column.note}" if column.note else ""
            verdict: ColumnDrift = {
                "name": name,
                "side": column.side,
                "score": round(shift.score, 4) if shift else None,
                "threshold": round(limit, 4) if shift else None,
                "drifted": shift is not None and shift.score > limit and name not in ignored,
                "aspect": shift.aspect if shift else None,
                "rows": column.rows,
                "note": "ignored" if name in ignored else note if shift else "too few rows to tell",
            }
            # That of a few rows would show what each of them holds.
            if details and column.rows >= MIN_ROWS:
                of, bars = column.bars(shift)
                gaps = [round(share, 6) for share in column.gaps]
                verdict["distribution"] = {"of": of, "bars": bars, "gaps": gaps}
            verdicts.append(verdict)
        return verdicts
