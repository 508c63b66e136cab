"""Sorts a model's versions by a metric or a param, and lines them up for comparison."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from registry.models import ModelVersion


class Measure(NamedTuple):
    """A metric or a param. `kind` is the field that holds it: "metrics" or "params"."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind}.{self.name}"

    def is_set(self, version: ModelVersion) -> bool:
        return self.name in getattr(version, self.kind)

    def of(self, version: ModelVersion) -> Any:
        return getattr(version, self.kind).get(self.name)


def measures(versions: Iterable[ModelVersion], kind: str) -> list[Measure]:
    """List the versions' metrics or params, those that most versions have first."""
    counts = Counter(name for version in versions for name in getattr(version, kind))
    return [Measure(kind, name) for name in sorted(counts, key=lambda name: (-counts[name], name))]


def varies(versions: Iterable[ModelVersion], measure: Measure) -> bool:
    """Return whether the versions differ in a metric or a param, or in having it."""
    return len({_rank(measure.of(each)) if measure.is_set(each) else None for each in versions}) > 1


def sort_by(
    versions: Sequence[ModelVersion], measure: Measure, descending: bool
) -> list[ModelVersion]:
    """Sort the versions. In both directions, numbers come first, and those without it last."""
    ordered = sorted(versions, key=lambda each: _rank(measure.of(each)), reverse=descending)
    return sorted(ordered, key=lambda each: (not measure.is_set(each), _rank(measure.of(each))[0]))


def _rank(value: Any) -> tuple[bool, Any]:
    """Return a key by which any two values compare. MLflow's "10" counts as the number."""
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return False, value if isinstance(value, int) else number
    except (TypeError, ValueError, OverflowError):
        pass
    return True, str(value)
