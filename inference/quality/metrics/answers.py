"""Lines a version's outputs up with the true labels, row by row."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchline.core.data.tensors import Array
from batchline.core.errors import BadRequest
from inference.jobs.readers.numbers import Notation, is_absent
from inference.quality.metrics.labels import (
    ClassIndex,
    Column,
    Label,
    as_arrow,
    as_numbers,
    distinct,
    key_of,
    text_of,
)
from inference.quality.metrics.tasks import Task, is_score_name, positive_class

MAX_UNLISTED_CLASSES = 1000
# How far rounding, to 16 bits at worst, may move a sum of probabilities.
_ROUNDING = 1e-2
_POINT = Notation()


class Outcome(IntEnum):
    """What became of a row."""

    JUDGED = 0
    # The version gave no answer, or one that is not finite. The row is left out.
    FAILED = 1
    # Its label is empty. The row is left out.
    UNLABELLED = 2
    # Its label is none of the classes, so the answer is wrong; or no number, so it is left out.
    UNKNOWN = 3


@dataclass(frozen=True)
class Answers:
    """Each row's label and prediction: numbers, or indexes into `classes`.

    No row is removed, so two versions' answers to one file line up. An unknown label has an index
    past the classes.
    """

    task: Task
    outcomes: Array
    truth: Array
    predicted: Array
    classes: tuple[str, ...] = ()
    positive: int | None = None
    # A column for each class, or None.
    scores: Array | None = None
    # Why the scores cannot give `roc_auc` or `log_loss`, by the metric's name.
    unscored: Mapping[str, str] = field(default_factory=dict)
    # The unknown labels, with the number of rows of each. `take` does not narrow them.
    unknown_labels: Counter[str] = field(default_factory=Counter)
    # What a metric has worked out that does not depend on weights.
    cache: dict[str, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def usable(self) -> Array:
        """Return a mask of the rows that the metrics are computed on."""
        judged: Array = self.outcomes == Outcome.JUDGED
        is_wrong = self.task.kind == "classification"
        return judged | (self.outcomes == Outcome.UNKNOWN) if is_wrong else judged

    def count(self, outcome: Outcome) -> int:
        return int((self.outcomes == outcome).sum())

    def take(self, rows: Array) -> "Answers":
        """Return some of the rows, by a mask or by their indexes."""
        return replace(
            self,
            outcomes=self.outcomes[rows],
            truth=self.truth[rows],
            predicted=self.predicted[rows],
            scores=None if self.scores is None else self.scores[rows],
        )


def line_up(
    task: Task, labels: Column, outputs: Mapping[str, Column], notation: Notation = _POINT
) -> Answers:
    """Pair the labels with `task.outputs`, in which a row that failed is null.

    Labels may be of any type, or their texts. `notation` is that of numbers that are text.
    """
    given = as_arrow(labels)
    if pa.types.is_fixed_size_list(given.type) and given.type.list_size == 1:
        given = _first(given)
    columns = {name: as_arrow(outputs[name]) for name in task.outputs}
    if task.kind == "classification":
        if _gives_classes_as_floats(task, columns):
            task = Task(task.kind, task.scores, names=task.names, positive=task.positive)
        return _classified(task, given, columns)
    predicted = as_numbers(_first(columns[task.prediction]))[0]
    truth, empty = as_numbers(given, notation)
    outcomes = _outcomes(np.isnan(predicted), empty, np.isnan(truth))
    unknown = _counted(given.filter(outcomes == Outcome.UNKNOWN))
    return Answers(
        task, outcomes, np.nan_to_num(truth), np.nan_to_num(predicted), unknown_labels=unknown
    )


def _gives_classes_as_floats(task: Task, columns: Mapping[str, pa.Array]) -> bool:
    """Return whether the one number that was taken for a score is always a whole number."""
    if task.prediction or is_score_name(task.scores):
        return False
    scores = _matrix(columns[task.scores])
    return scores is not None and scores.shape[1] == 1 and not np.nan_to_num(scores % 1).any()


def _classified(task: Task, labels: pa.Array, columns: Mapping[str, pa.Array]) -> Answers:
    spellings, codes = distinct(labels)
    scores: Array | None = None
    unscored = "the version gives no probabilities"
    if task.scores and not task.ranked:
        scores, unscored = _matrix(columns[task.scores]), "the rows differ in their scores' number"
    is_single = scores is not None and scores.shape[1] == 1
    if scores is not None and is_single:
        scores = np.hstack([1 - scores, scores])

    own: Sequence[Label] = task.classes
    if task.prediction:
        said, picks = distinct(_first(columns[task.prediction]))
        if not own:
            every = distinct(columns[task.prediction].flatten())[0] if task.ranked else said
            own, in_order = _unlisted_classes(task, every, picks, scores, spellings)
            if scores is not None and not in_order:
                scores = None
                unscored = "the version does not say which class each score is for; list the "
                unscored += "classes in their order, with the option `classes`"
        predicted = _indexes(own, said)[picks]
    elif scores is None:
        raise BadRequest(unscored, task.scores)
    else:
        own = own or range(scores.shape[1])
        # A logit is on the second class's side from 0, and a probability from one half.
        is_outside = (np.abs(scores - 0.5) > 0.5 + _ROUNDING).any()
        is_logit = is_single and (is_outside or "logit" in task.scores.lower())
        predicted = (scores[:, 1] > 0).astype(int) if is_logit else scores.argmax(1)
    if task.names and len(task.names) != len(own):
        raise BadRequest(f"the version has {len(own)} classes", "classes")
    failed = predicted < 0
    if task.ranked:
        scores = _spread(columns[task.prediction], columns[task.scores], own)
        unscored = f"the version gave only its best classes, not all {len(own)}; raise `top_k`"
        scores = None if np.isnan(scores[~failed]).any() else scores
    if scores is not None and scores.shape[1] != len(own):
        unscored = f"there are {scores.shape[1]} scores for {len(own)} classes"
        scores = None
    if scores is not None:
        failed |= ~np.isfinite(scores).all(1)
        scores = np.where(failed[:, None], 0, scores)

    classes = tuple(map(text_of, task.names or own))
    found = _indexes(classes, spellings)
    strange: dict[object, int] = {}
    for at, text in enumerate(spellings):
        if found[at] < 0 and not is_absent(text):
            found[at] = len(classes) + strange.setdefault(key_of(text), len(strange))
    truth = found[codes]
    outcomes = _outcomes(failed, truth < 0, truth >= len(classes))
    reasons = dict.fromkeys(("roc_auc", "log_loss"), unscored)
    if scores is not None:
        reasons = _why_not_probabilities(task, scores[~failed], is_single)
    return Answers(
        task,
        outcomes,
        truth.clip(0),
        predicted.clip(0),
        classes,
        positive_class(classes, task.positive),
        scores,
        reasons,
        _counted(labels.filter(outcomes == Outcome.UNKNOWN)),
    )


def _unlisted_classes(
    task: Task, said: list[str], picks: Array, scores: Array | None, labels: list[str]
) -> tuple[Sequence[Label], bool]:
    """Return the classes of a version that lists none, and whether the scores are in that order.

    The order shows in the answers, as the class that comes with each best score.
    """
    if task.names and None not in map(ClassIndex(task.names).find, said):
        return task.names, True
    width = len(task.names) or (0 if scores is None else scores.shape[1])
    counts = {*map(key_of, said)} <= {*range(width)}
    if task.names and counts:
        return range(width), True
    index = ClassIndex(said)
    others = {key_of(text): text.strip() for text in labels if not is_absent(text)}
    unsaid = [] if task.names else [text for text in others.values() if index.find(text) is None]
    if scores is not None:
        # Either of two scores that tie may have been the best.
        clear = (picks >= 0) & ((scores == scores.max(1, keepdims=True)).sum(1) == 1)
        pairs = np.unique(scores[clear].argmax(1) * len(said) + picks[clear])
        seen = {int(pair) // len(said): said[pair % len(said)] for pair in pairs}
        if len(pairs) == len(seen) == len({*seen.values()}):
            if counts and all(key_of(name) == at for at, name in seen.items()):
                return range(width), True
            rest = [name for name in (*said, *unsaid) if name not in seen.values()]
            if len(seen) == width or (len(seen) == width - 1 and len(rest) == 1):
                return [seen[at] if at in seen else rest[0] for at in range(width)], True
    if task.names:
        raise BadRequest(
            "the version's classes have no known order; list them as `classes` of its output, in "
            "its signature",
            "classes",
        )
    classes = [*said, *unsaid]
    if len(classes) > MAX_UNLISTED_CLASSES and not task.ranked:
        raise BadRequest(
            f"the labels and answers have over {MAX_UNLISTED_CLASSES} different values; if they "
            "are amounts, set the option `task` to regression"
        )
    if len(classes) == 1 and key_of(classes[0]) in (0, 1):
        classes.append("0" if key_of(classes[0]) else "1")
    return sorted(classes, key=lambda name: (isinstance(key := key_of(name), str), key)), False


def _why_not_probabilities(task: Task, scores: Array, is_single: bool) -> dict[str, str]:
    in_range = ((scores >= -_ROUNDING) & (scores <= 1 + _ROUNDING)).all()
    sums_to_1 = (np.abs(scores.sum(1) - 1) <= _ROUNDING).all()
    if in_range and sums_to_1 and "logit" not in task.scores.lower():
        return {}
    why = f"the output {task.scores} does not hold probabilities that add up to 1"
    # One score ranks the rows, on whatever scale it is.
    return dict.fromkeys(["log_loss"] if is_single else ["roc_auc", "log_loss"], why)


def _indexes(classes: Sequence[Label], texts: list[str]) -> Array:
    """Return each text's class or -1, and then one more -1, which the index of a null finds."""
    index = ClassIndex(classes)
    return np.array([*(-1 if at is None else at for at in map(index.find, texts)), -1])


def _outcomes(failed: Array, empty: Array, unknown: Array) -> Array:
    choices = [Outcome.FAILED, Outcome.UNLABELLED, Outcome.UNKNOWN]
    return np.select([failed, empty, unknown], choices, Outcome.JUDGED).astype(np.int8)


def _counted(labels: pa.Array) -> Counter[str]:
    texts, codes = distinct(labels)
    return Counter(dict(zip(texts, np.bincount(codes).tolist(), strict=True)))


def _lengths(column: pa.Array) -> Array:
    lengths: Array = pc.list_value_length(column).fill_null(0).to_numpy()
    return lengths


def _first(column: pa.Array) -> pa.Array:
    """Return each row's first element if the rows are lists, with null for an empty one."""
    while pa.types.is_nested(column.type):
        lengths = _lengths(column)
        starts = pa.array(np.cumsum(lengths) - lengths, mask=lengths == 0)
        column = column.flatten().take(starts)
    return column


def _doubles(column: pa.Array) -> Array:
    values: Array = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values


def _matrix(column: pa.Array) -> Array | None:
    """Return a row of scores for each row, of NaN where it has none. None if they are ragged."""
    if not pa.types.is_nested(column.type):
        return _doubles(column)[:, None]
    lengths = _lengths(column)
    width = int(lengths.max(initial=1))
    if not np.isin(lengths, (0, width)).all():
        return None
    matrix = np.full((len(column), width), np.nan)
    matrix[lengths > 0] = _doubles(column.flatten()).reshape(-1, width)
    return matrix


def _spread(labels: pa.Array, scores: pa.Array, classes: Sequence[Label]) -> Array:
    """Put ranked scores in the order of the classes. If a top-k has cut any, all are NaN."""
    lengths = _lengths(labels)
    if not np.isin(lengths, (0, len(classes))).all() or (lengths != _lengths(scores)).any():
        return np.full((len(labels), 1), np.nan)
    texts, codes = distinct(labels.flatten())
    matrix = np.full((len(labels), len(classes)), np.nan)
    rows = np.repeat(np.arange(len(labels)), lengths)
    matrix[rows, _indexes(classes, texts)[codes]] = _doubles(scores.flatten())
    return matrix
