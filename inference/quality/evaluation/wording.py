"""Says in sentences how an evaluation's metrics came about, for the CLI and the admin alike."""

from collections.abc import Mapping
from typing import Any

Found = Mapping[str, Any]


def method(found: Found) -> str:
    """Return what was judged, and how the classes are averaged."""
    outputs = " and ".join(found["outputs"])
    if found["task"] == "regression":
        return f"A regression, judged by {outputs}."
    if found["average"] == "binary":
        how = f"The positive class, which f1 and roc_auc are about, is {found['positive']}."
    else:
        how = "f1 and roc_auc are macro averages: each class counts alike, against the rest."
    return f"A classification, judged by {outputs}. {how}"


def gaps(found: Found) -> list[str]:
    """Return a sentence for each kind of row that failed, or that has no known label."""
    lines = []
    if found["failed"]:
        codes = ", ".join(f"{count:,} {code}" for code, count in found["error_counts"].items())
        lines.append(f"Rows that failed, and are left out: {found['failed']:,} ({codes}).")
    if found["unlabelled"]:
        lines.append(f"Rows whose label is empty, and are left out: {found['unlabelled']:,}.")
    if found["unknown"]:
        some = ", ".join(f"{count:,} {text!r}" for text, count in found["unknown_labels"].items())
        what = (
            "no number, and are left out"
            if found["task"] == "regression"
            else "none of the classes, and count as wrong in accuracy and f1 only"
        )
        lines.append(f"Rows whose label is {what}: {found['unknown']:,}{some and f' ({some})'}.")
    return lines


def group_name(group: Found) -> str:
    if group["others"]:
        return f"({group['others']:,} other values)"
    return "(empty)" if group["value"] is None else str(group["value"])


def figure(value: float | None) -> str:
    """Return a metric as it is shown: with four decimals, or four digits if it is tiny."""
    if value is None:
        return "-"
    return f"{value:,.4f}" if 1e-3 <= abs(value) < 1e12 or not value else f"{value:.4g}"
