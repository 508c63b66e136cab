"""Computes the metrics of answers, each as scikit-learn does, in double precision."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from batchline.core.data.tensors import Array
from inference.quality.metrics.answers import Answers, Outcome
from inference.quality.metrics.labels import key_of
from inference.quality.metrics.tasks import METRICS, listed

MAX_MATRIX_CLASSES = 100
UNKNOWN_CLASS = "(unknown)"
_EPSILON = float(np.finfo(np.float64).eps)


class Measured(NamedTuple):
    """Metrics by name, and the reason for each one that is undefined on these rows."""

    values: dict[str, float]
    undefined: dict[str, str]


class ConfusionMatrix(NamedTuple):
    """The number of rows of each true class, in rows, and predicted class, in columns."""

    classes: list[str]
    counts: list[list[int]]


class _Undefined(Exception):
    pass


def measure(
    answers: Answers, weights: Array | None = None, only: Iterable[str] | None = None
) -> Measured:
    """Compute the task's metrics, or `only` some. `weights` has a number for every row.

    With two classes `f1` and `roc_auc` are those of the positive one, and with more they are macro
    averages. `roc_auc` and `log_loss` leave out the rows whose label is unknown.
    """
    weights = answers.usable * (1.0 if weights is None else weights.astype(float))
    measured = Measured({}, {})
    for name in METRICS[answers.task.kind] if only is None else only:
        try:
            if not weights.any():
                raise _Undefined("no row has both a label and an answer")
            with np.errstate(over="ignore", invalid="ignore"):
                value = float(_FUNCTIONS[name](answers, weights))
            if not math.isfinite(value):
                raise _Undefined("the numbers are too large")
            measured.values[name] = value
        except _Undefined as reason:
            measured.undefined[name] = str(reason)
    return measured


def confusion_matrix(answers: Answers) -> ConfusionMatrix | None:
    """Count the rows by true and predicted class. Unknown labels share a last class.

    Of very many classes, only those that occur are listed. Returns None if even those are too many.
    """
    known, usable = len(answers.classes), answers.usable
    truth, predicted = answers.truth[usable].clip(max=known), answers.predicted[usable]
    shown = np.union1d(truth, predicted)
    shown = np.union1d(shown, np.arange(known)) if known <= MAX_MATRIX_CLASSES else shown
    if (shown < known).sum() > MAX_MATRIX_CLASSES:
        return None
    cells = np.searchsorted(shown, truth) * len(shown) + np.searchsorted(shown, predicted)
    counts = np.bincount(cells, minlength=len(shown) ** 2).reshape(len(shown), len(shown))
    names = (*answers.classes, UNKNOWN_CLASS)
    return ConfusionMatrix([names[at] for at in shown], counts.tolist())


def _accuracy(answers: Answers, weights: Array) -> float:
    return float(np.average(answers.truth == answers.predicted, weights=weights))


def _f1(answers: Answers, weights: Array) -> float:
    truth, predicted = answers.truth, answers.predicted
    size = max(len(answers.classes), int(truth.max()) + 1)
    hits = np.bincount(truth, weights * (truth == predicted), size)
    totals = np.bincount(truth, weights, size) + np.bincount(predicted, weights, size)
    if answers.positive is None:
        return float(np.mean(2 * hits[totals > 0] / totals[totals > 0]))
    if not totals[answers.positive]:
        raise _Undefined(f"no label and no answer is {answers.classes[answers.positive][:40]}")
    return float(2 * hits[answers.positive] / totals[answers.positive])


def _scored(answers: Answers, weights: Array, name: str) -> tuple[Array, Array]:
    """Return the scores, and the weights of the rows whose label is a class."""
    if answers.scores is None or name in answers.unscored:
        raise _Undefined(answers.unscored[name])
    weights = weights * (answers.outcomes == Outcome.JUDGED)
    if not weights.any():
        raise _Undefined("no label is one of the classes")
    return answers.scores, weights


def _roc_auc(answers: Answers, weights: Array) -> float:
    scores, weights = _scored(answers, weights, "roc_auc")
    classes = answers.classes
    totals = np.bincount(answers.truth, weights, len(classes))
    if absent := [name for name, total in zip(classes, totals, strict=False) if not total]:
        raise _Undefined(f"it needs labels of every class, and none is {listed(absent)}")
    if len(classes) < 2:
        raise _Undefined("it needs two classes")
    # Two classes have one area, but for rounding. It is the greater one's, as in scikit-learn.
    judged = range(len(classes)) if len(classes) > 2 else [int([*map(key_of, classes)] != [1, 0])]
    if "ranks" not in answers.cache:
        answers.cache["ranks"] = [np.unique(scores[:, at], return_inverse=True)[1] for at in judged]
    areas = []
    for at, ranks in zip(judged, answers.cache["ranks"], strict=True):
        own = np.bincount(ranks, weights * (answers.truth == at))
        others = np.bincount(ranks, weights * (answers.truth != at))
        # The chance that a row of the class outranks another row, in which a tie counts half.
        areas.append((own * (others.cumsum() - others / 2)).sum() / (own.sum() * others.sum()))
    return float(np.mean(areas))


def _log_loss(answers: Answers, weights: Array) -> float:
    scores, weights = _scored(answers, weights, "log_loss")
    if "losses" not in answers.cache:
        given = scores[np.arange(len(scores)), answers.truth.clip(max=scores.shape[1] - 1)]
        answers.cache["losses"] = -np.log(given.clip(_EPSILON, 1 - _EPSILON))
    return float(np.average(answers.cache["losses"], weights=weights))


def _errors(answers: Answers, weights: Array) -> Array:
    return np.where(weights > 0, answers.truth - answers.predicted, 0)


def _mae(answers: Answers, weights: Array) -> float:
    return float(np.average(np.abs(_errors(answers, weights)), weights=weights))


def _rmse(answers: Answers, weights: Array) -> float:
    return math.sqrt(np.average(_errors(answers, weights) ** 2, weights=weights))


def _r2(answers: Answers, weights: Array) -> float:
    errors = _errors(answers, weights)[weights > 0]
    truth, weights = answers.truth[weights > 0], weights[weights > 0]
    if truth.min() == truth.max():
        raise _Undefined("all labels are the same")
    spread = (weights * (truth - np.average(truth, weights=weights)) ** 2).sum()
    return float(1 - (weights * errors**2).sum() / spread)


_FUNCTIONS: dict[str, Callable[[Answers, Array], float]] = {
    "accuracy": _accuracy,
    "f1": _f1,
    "roc_auc": _roc_auc,
    "log_loss": _log_loss,
    "mae": _mae,
    "rmse": _rmse,
    "r2": _r2,
}
