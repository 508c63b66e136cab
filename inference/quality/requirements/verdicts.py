"""Says whether a version meets a requirement, and if not, why."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from batchline.core.releases.requirements import LOWER_IS_BETTER, RequirementTerms
from inference.models import Assessment
from inference.quality.requirements.assessments import pairing_of
from inference.quality.requirements.pairing import PairedMetric, Pairing
from registry.models import Evaluation

# This share of the rows may fail if the baseline fails them too, since the file is then at fault.
EXCUSED_SHARE = 0.05

Standing = Literal["waiting", "met", "failed"]


class Verdict(NamedTuple):
    """Where a version stands on a requirement. `reason` is given if it failed."""

    status: Standing
    reason: str = ""


def judge(terms: RequirementTerms, row: Assessment | None, new: int, old: int | None) -> Verdict:
    """Judge version `new` by its assessment. `old` is the baseline's number, if there is one.

    A reason quotes no row of the file, since viewers and webhooks get it.
    """
    if row and (pairing := pairing_of(row)):
        reason = "; ".join(faults(terms, pairing, new, old, _why_no_baseline(row)))
        return Verdict("failed" if reason else "met", reason)
    if row and (cause := why_unassessed(row)):
        return Verdict("failed", f"version {new} cannot be judged on {terms.dataset}: {cause}")
    return Verdict("waiting")


def why_unassessed(row: Assessment) -> str:
    """Return why an assessment has ended without metrics, or "" if it has not."""
    return "" if row.pairing_json else row.error or _failure(row.candidate_evaluation)


def faults(
    terms: RequirementTerms, pairing: Pairing, new: int, old: int | None, no_baseline: str = ""
) -> Iterator[str]:
    """Yield a sentence for each bound that the candidate misses."""
    subject = f"{terms.metric} on {terms.dataset}"
    metric = pairing.metrics.get(terms.metric)
    if metric is None or metric.candidate is None:
        cause = metric.problem if metric else f"its metrics are {', '.join(pairing.metrics)}"
        yield f"version {new} has no {subject}: {cause}"
        return
    if not _are_failures_allowed(terms, metric, pairing.rows):
        yield (
            f"version {new} failed {metric.failed_rows:,} of the {pairing.rows:,} rows that count "
            f"for {subject}, and --max-failed allows {terms.max_failed:,}"
        )
    for word, bound, sign in (("least", terms.min, -1), ("most", terms.max, 1)):
        if bound is not None and _exceeds(sign * metric.candidate, sign * bound):
            value = _figure(metric.candidate, bound)
            other = "" if metric.baseline is None else f" (version {old}: {metric.baseline:.6g})"
            wanted = f"must be at {word} {bound:.10g}"
            yield f"{subject} is {value} for version {new}{other}, and {wanted}"
    if terms.max_drop is None or old is None:
        return
    if metric.paired is None:
        yield f"{subject} cannot be compared with version {old}'s: {no_baseline or metric.problem}"
        return
    before, after = metric.paired
    sign = 1 if terms.metric in LOWER_IS_BETTER else -1
    if _exceeds(sign * after, sign * before + terms.max_drop):
        drop = _figure(abs(after - before), terms.max_drop)
        yield (
            f"{subject} is {after:.6g} for version {new} and {before:.6g} for version {old}, which "
            f"is {drop} worse, and may be at most {terms.max_drop:.10g} worse"
        )


def _are_failures_allowed(terms: RequirementTerms, metric: PairedMetric, rows: int) -> bool:
    excused = not metric.newly_failed_rows and metric.failed_rows <= EXCUSED_SHARE * rows
    return excused or metric.failed_rows <= terms.max_failed


def _exceeds(value: float, bound: float) -> bool:
    # In floating point, 0.95 - 0.01 is not 0.94.
    return value > bound and not math.isclose(value, bound, rel_tol=1e-12, abs_tol=1e-15)


def _figure(value: float, bound: float) -> str:
    """Format a value with enough digits to tell it from the bound that it misses."""
    return f"{value:.6g}" if f"{value:.6g}" != f"{bound:.6g}" else f"{value:.15g}"


def _why_no_baseline(row: Assessment) -> str:
    if row.baseline_id is None:
        return "that version is deleted"
    if row.baseline_evaluation is None:
        return "that version cannot be evaluated on it"
    return _failure(row.baseline_evaluation)


def _failure(evaluation: Evaluation | None) -> str:
    if evaluation is None or evaluation.status != Evaluation.Status.FAILED:
        return ""
    command = f"batchline evaluation show {evaluation.version.model} {evaluation.uid[:8]}"
    return f"its evaluation failed ({evaluation.error_code}); `{command}` says why"
