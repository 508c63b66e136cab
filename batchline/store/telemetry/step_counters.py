"""Writes and reads the counts of a pipeline's steps, among its version's counters."""

from collections import Counter
from typing import NamedTuple


class StepFigures(NamedTuple):
    """The totals of one step. `seconds` sums each item's time from its start to its result."""

    succeeded: int
    failed: int
    seconds: float


def count_step_items(
    counts: Counter[str], step: str, succeeded: int, failed: int, seconds: float
) -> None:
    counts[f"step:{step}:ok"] += succeeded
    counts[f"step:{step}:error"] += failed
    counts[f"step:{step}:us"] += round(seconds * 1e6) * (succeeded + failed)


def step_figures(counts: Counter[str], step: str) -> StepFigures:
    ok, errors, microseconds = (counts[f"step:{step}:{field}"] for field in ("ok", "error", "us"))
    return StepFigures(ok, errors, microseconds / 1e6)
