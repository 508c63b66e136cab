"""Works out what an evaluation shows: its counts, metrics, confusion matrix and groups."""

from typing import Literal, TypedDict

import numpy as np
import pyarrow as pa

from batchline.core.errors import BadRequest
from inference.quality.metrics.answers import Answers, Outcome
from inference.quality.metrics.doubts import check_numbering
from inference.quality.metrics.labels import distinct, key_of
from inference.quality.metrics.measures import MAX_MATRIX_CLASSES, confusion_matrix, measure
from inference.quality.metrics.tasks import TaskKind, listed

MAX_GROUPS = 50
_MOST_LISTED = 20
_LONGEST_VALUE = 80


class MetricValues(TypedDict, total=False):
    """The metrics that are defined. The matrix has a row for each true class."""

    accuracy: float
    f1: float
    roc_auc: float
    log_loss: float
    confusion_matrix: list[list[int]]
    mae: float
    rmse: float
    r2: float


class RowCounts(TypedDict):
    """How many rows there are, and how many the metrics are computed on.

    Failed and unlabelled rows are left out. An unknown label is a wrong answer of a classifier,
    and is left out of a regression.
    """

    rows: int
    evaluated: int
    failed: int
    unlabelled: int
    unknown: int


class GroupReport(RowCounts):
    """The rows that have one `value` in the column of the split, or none (null).

    With `others` above 0, it holds that many of the rarest values together.
    """

    value: str | None
    others: int
    metrics: MetricValues
    undefined: dict[str, str]


class RowFailure(TypedDict):
    """A row that failed, by its number in the file."""

    row: int
    message: str


class Report(RowCounts):
    """All that an evaluation found. `undefined` has the reason for each metric that is absent."""

    task: TaskKind | None
    outputs: list[str]
    # Those of the confusion matrix.
    classes: list[str]
    average: Literal["binary", "macro"] | None
    positive: str | None
    metrics: MetricValues
    undefined: dict[str, str]
    error_counts: dict[str, int]
    failures: list[RowFailure]
    unknown_labels: dict[str, int]
    groups: list[GroupReport]
    notes: list[str]


def empty_report() -> Report:
    """Return the report of an evaluation that is not done."""
    return {
        "rows": 0,
        "evaluated": 0,
        "failed": 0,
        "unlabelled": 0,
        "unknown": 0,
        "task": None,
        "outputs": [],
        "classes": [],
        "average": None,
        "positive": None,
        "metrics": {},
        "undefined": {},
        "error_counts": {},
        "failures": [],
        "unknown_labels": {},
        "groups": [],
        "notes": [],
    }


def make_report(answers: Answers, split: pa.Array | None) -> Report:
    """Return a report that lacks only what the job knows: its errors and notes."""
    values, undefined = measure(answers)
    metrics: MetricValues = {**values}  # type: ignore[typeddict-item]
    classifies = answers.task.kind == "classification"
    classes: list[str] = []
    if classifies and (matrix := confusion_matrix(answers)):
        classes, metrics["confusion_matrix"] = matrix
    elif classifies:
        undefined["confusion_matrix"] = f"more than {MAX_MATRIX_CLASSES} classes occur"
    positive = None if answers.positive is None else answers.classes[answers.positive]
    return {
        **empty_report(),
        **_counts(answers),
        "task": answers.task.kind,
        "outputs": list(answers.task.outputs),
        "classes": [name[:_LONGEST_VALUE] for name in classes],
        "average": ("macro" if positive is None else "binary") if classifies else None,
        "positive": positive,
        "metrics": metrics,
        "undefined": undefined,
        "unknown_labels": {
            label[:_LONGEST_VALUE]: count
            for label, count in answers.unknown_labels.most_common(_MOST_LISTED)
        },
        "groups": [] if split is None else _groups(answers, split),
    }


def check_labels(answers: Answers, column: str) -> None:
    """Raise BadRequest, with the likely cause, if no row's label can be judged."""
    if answers.task.kind == "classification" and not answers.task.classes:
        _check_overlap(answers, column)
    if answers.count(Outcome.JUDGED):
        return check_numbering(answers)
    if not answers.unknown_labels:
        raise BadRequest(f"the column {column} is empty in every row that has an answer", "label")
    found = listed(label for label, _ in answers.unknown_labels.most_common(13))
    if answers.task.kind == "regression":
        raise BadRequest(
            f"the version gives a number, but no label is a plain one: the column {column} has "
            f"{found}; if the version is a classifier, set the options `task` and `classes`",
            "label",
        )
    raise BadRequest(
        f"no label is one of the version's classes, which are {listed(answers.classes)}; the "
        f"column {column} has {found}. If those stand for the classes, list them in the classes' "
        "order with the option `classes`",
        "label",
    )


def _check_overlap(answers: Answers, column: str) -> None:
    """Refuse labels that have nothing in common with the answers of a version without classes."""
    judged = answers.outcomes == Outcome.JUDGED
    given, said = np.unique(answers.truth[judged]), np.unique(answers.predicted[judged])
    if min(len(given), len(said)) > 1 and not np.isin(given, said).any():
        labels, classes = (listed(answers.classes[at] for at in each) for each in (given, said))
        raise BadRequest(
            f"the version answers {classes}, and no label is one of those; {column} has {labels}",
            "label",
        )


def _counts(answers: Answers) -> RowCounts:
    return {
        "rows": len(answers),
        "evaluated": int(answers.usable.sum()),
        "failed": answers.count(Outcome.FAILED),
        "unlabelled": answers.count(Outcome.UNLABELLED),
        "unknown": answers.count(Outcome.UNKNOWN),
    }


def _groups(answers: Answers, split: pa.Array) -> list[GroupReport]:
    """Report on the most frequent values of a column, and on all the rarer ones together."""
    spellings, codes = distinct(split)
    # The last stands for null, whose index is -1.
    texts = [*(text.strip() for text in spellings), ""]
    numbers = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    values, codes = list(numbers), np.array([numbers[text] for text in texts])[codes]
    sizes = np.bincount(codes)
    present = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    own = present if len(present) <= MAX_GROUPS else present[: MAX_GROUPS - 1]

    def group(value: str, others: int, some: Answers) -> GroupReport:
        metrics, undefined = measure(some)
        return {
            "value": value[:_LONGEST_VALUE] or None,
            "others": others,
            **_counts(some),
            "metrics": metrics,  # type: ignore[typeddict-item]
            "undefined": undefined,
        }

    def place(at: int) -> tuple[bool, bool, object]:
        return not values[at], isinstance(key := key_of(values[at]), str), key

    groups = [group(values[at], 0, answers.take(codes == at)) for at in sorted(own, key=place)]
    if rest := len(present) - len(own):
        groups.append(group("", rest, answers.take(~np.isin(codes, own))))
    return groups
