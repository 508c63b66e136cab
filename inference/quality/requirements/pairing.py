"""Compares two versions' metrics on the same rows, with a bootstrap interval for the difference."""

import msgspec
import numpy as np

from batchline.core.data.tensors import Array
from inference.quality.metrics.answers import Answers, Outcome
from inference.quality.metrics.labels import key_of
from inference.quality.metrics.measures import measure
from inference.quality.metrics.tasks import METRICS

CONFIDENCE = 0.95
_SEED = 0
_RESAMPLES = 1000
# A file of more rows gets fewer resamples, since its interval is narrow and each one is slow.
_MANY_ROWS, _FEWER_RESAMPLES = 100_000, 200
# These leave out the rows whose label is none of the version's classes.
_SCORED = ("roc_auc", "log_loss")


class PairedMetric(msgspec.Struct):
    """One metric of a candidate, and of the baseline that it would replace."""

    # Each on all the rows that its version answered.
    candidate: float | None
    baseline: float | None
    # Why the candidate has no value, or else why the two cannot be compared.
    problem: str
    # Rows that the candidate's value leaves out through its own fault, and how many of those the
    # baseline answered.
    failed_rows: int
    newly_failed_rows: int
    # The baseline's and the candidate's value on the rows that both answered.
    paired: tuple[float, float] | None = None
    # For the candidate's value minus the baseline's.
    interval: tuple[float, float] | None = None


class Pairing(msgspec.Struct):
    """The metrics of a candidate and a baseline on one data set."""

    rows: int
    metrics: dict[str, PairedMetric]


def pair(candidate: Answers, baseline: Answers | None) -> Pairing:
    """Compute both versions' metrics, without intervals."""
    own = measure(candidate)
    theirs = measure(baseline).values if baseline else {}
    metrics = {}
    for name in METRICS[candidate.task.kind]:
        failed = _failed(candidate, name)
        metric = metrics[name] = PairedMetric(
            candidate=own.values.get(name),
            baseline=theirs.get(name),
            problem=own.undefined.get(name, ""),
            failed_rows=int(failed.sum()),
            newly_failed_rows=int(failed.sum()),
        )
        if not baseline or metric.candidate is None:
            continue
        metric.problem = _why_not_comparable(candidate, baseline, name, theirs)
        if not metric.problem:
            metric.newly_failed_rows = int((failed & ~_failed(baseline, name)).sum())
            metric.paired = _both(candidate, baseline, name, _shared(candidate, baseline, name))
            metric.problem = "" if metric.paired else "too few rows were answered by both"
    return Pairing(len(candidate), metrics)


def add_intervals(pairing: Pairing, candidate: Answers, baseline: Answers) -> None:
    """Give each difference its percentile interval. Both versions get the same resampled rows."""
    names = [name for name, metric in pairing.metrics.items() if metric.paired]
    shared = {name: _shared(candidate, baseline, name) for name in names}
    differences: dict[str, list[float]] = {name: [] for name in names}
    rows, random = pairing.rows, np.random.default_rng(_SEED)
    resamples = _RESAMPLES if rows <= _MANY_ROWS else _FEWER_RESAMPLES
    for _ in range(resamples):
        counts = np.bincount(random.integers(rows, size=rows), minlength=rows)
        for name in names:
            if values := _both(candidate, baseline, name, counts * shared[name]):
                differences[name].append(values[1] - values[0])
    for name, found in differences.items():
        # A resample that lacks a rare class has no `roc_auc`.
        if len(found) >= resamples / 2:
            low, high = np.quantile(found, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
            pairing.metrics[name].interval = float(low), float(high)


def _failed(answers: Answers, name: str) -> Array:
    faults = [Outcome.FAILED, Outcome.UNKNOWN] if name in _SCORED else [Outcome.FAILED]
    return np.isin(answers.outcomes, faults)


def _shared(candidate: Answers, baseline: Answers, name: str) -> Array:
    rows: Array = candidate.usable & baseline.usable
    return rows & ~(_failed(candidate, name) | _failed(baseline, name))


def _both(
    candidate: Answers, baseline: Answers, name: str, weights: Array
) -> tuple[float, float] | None:
    old, new = (measure(each, weights, [name]).values.get(name) for each in (baseline, candidate))
    return None if old is None or new is None else (old, new)


def _why_not_comparable(
    candidate: Answers, baseline: Answers, name: str, theirs: dict[str, float]
) -> str:
    if name not in theirs:
        return f"only one of them has {name}"
    if len(candidate) != len(baseline):
        return "they read different numbers of rows from the file"
    positives = {
        None if each.positive is None else key_of(each.classes[each.positive])
        for each in (candidate, baseline)
    }
    if name == "f1" and len(positives) > 1:
        return "their f1 is not about the same class; keep the data set with the option `positive`"
    return ""
