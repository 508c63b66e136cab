"""Finds what a version predicts, and in which outputs, from its signature."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import FLOATS, TEXTS
from batchline.core.errors import BadRequest
from inference.quality.metrics.labels import ClassIndex, Label, key_of, text_of

TaskKind = Literal["classification", "regression"]

METRICS: dict[TaskKind, tuple[str, ...]] = {
    "classification": ("accuracy", "f1", "roc_auc", "log_loss"),
    "regression": ("mae", "rmse", "r2"),
}

_LABEL_NAMES = ("label", "output_label", "class_index")
_SCORE_NAME = re.compile(r"prob|score|logit|softmax|sigmoid", re.IGNORECASE)
# With one of these, `labels` names things that were found in an item, and not the item's class.
_FINDINGS = {"boxes", "starts"}
_NO_PREDICTIONS = {"embedding", "transformed", "contributions", "classes"}


class Task(msgspec.Struct, frozen=True):
    """Says whether a version classifies or regresses, and which outputs hold its answers."""

    kind: TaskKind
    # The output that holds the class or the number. Without one, the best score decides.
    prediction: str = ""
    # The output that holds a score for each class, or for the second of two.
    scores: str = ""
    # Whether `prediction` lists the best classes, and `scores` holds theirs in the same order.
    ranked: bool = False
    # The classes in the order of the scores, as the model gives them. Empty if it lists none.
    classes: tuple[Label, ...] = ()
    # What the labels call those classes, if that differs.
    names: tuple[str, ...] = ()
    # The class that `f1` is about, if there are two. Empty for the default.
    positive: str = ""

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.prediction, self.scores)))

    @property
    def metrics(self) -> tuple[str, ...]:
        """Return the names of the metrics that such outputs can give."""
        return METRICS[self.kind][: None if self.scores or self.kind == "regression" else 2]


def find_task(
    signature: Signature,
    *,
    kind: TaskKind | None = None,
    output: str = "",
    positive: str = "",
    classes: Sequence[str] = (),
) -> Task:
    """Return a version's task. Raise BadRequest, with the way to choose, if it is not clear.

    `classes` are the labels that stand for the model's classes, in the model's order.
    """
    specs = {spec.name: spec for spec in signature.outputs}
    if output and output not in specs:
        raise BadRequest(f"no output {output[:80]!r}; it has {listed(specs)}", "output")
    task = _task_of(specs[output] if output else _choose(specs, kind), specs, kind)
    if task.kind == "regression":
        if positive or classes:
            message = "a regression has no classes; if this is a classifier, set the option `task`"
            raise BadRequest(message, "positive" if positive else "classes")
        return task
    if task.classes and len(classes) not in (0, len(task.classes)):
        raise BadRequest(f"expected one for each class: {listed(task.classes)}", "classes")
    if len({*map(key_of, classes)}) < len(classes) or len(classes) == 1:
        raise BadRequest("expected two or more, all different", "classes")
    task = msgspec.structs.replace(task, names=tuple(classes), positive=positive)
    if known := task.names or task.classes:
        positive_class(known, positive)
    return task


def positive_class(classes: Sequence[Label], chosen: str = "") -> int | None:
    """Return the index of the positive one of two classes, or None if there are more.

    By default it is the one that means 1, true or yes, as in scikit-learn, or else the second.
    """
    if not chosen:
        return None if len(classes) != 2 else int(key_of(classes[0]) != 1)
    found = ClassIndex(classes).find(chosen)
    if found is None or len(classes) != 2:
        raise BadRequest(
            f"expected one of two classes; the classes are {listed(classes)}", "positive"
        )
    return found


def is_score_name(output: str) -> bool:
    return bool(_SCORE_NAME.search(output))


def _choose(specs: dict[str, TensorSpec], kind: TaskKind | None) -> TensorSpec:
    """Return the output that holds the prediction."""
    if {"labels", "scores"} <= specs.keys():
        return specs["labels"]
    usable = [spec for name, spec in specs.items() if name not in _NO_PREDICTIONS]
    labels = [spec for spec in usable if spec.name in _LABEL_NAMES or _lists_classes(spec)]
    if kind == "regression":
        choices = [spec for spec in usable if _is_single(spec) and spec.datatype not in TEXTS]
    else:
        choices = labels or [spec for spec in usable if spec.name == "prediction"]
        # A class and its scores are one answer.
        singles = [spec for spec in usable if _is_single(spec) and spec.datatype not in FLOATS]
        rest = [spec for spec in usable if spec not in singles]
        if not choices and len(singles) == 1 and all(map(_holds_scores, rest)):
            choices = singles
    choices = choices or usable
    if not choices:
        has = listed(specs)
        raise BadRequest(f"the version gives neither a class nor a number; its outputs are {has}")
    if len(choices) > 1:
        raise BadRequest(
            f"any of {listed([spec.name for spec in choices])} may be the prediction; "
            "name one with the option `output`"
        )
    return choices[0]


def _task_of(spec: TensorSpec, specs: dict[str, TensorSpec], kind: TaskKind | None) -> Task:
    if spec.name in ("labels", "scores") and {"labels", "scores"} <= specs.keys():
        if _FINDINGS & specs.keys():
            raise BadRequest(
                "the version finds objects or spans; only one class or number a row can be judged"
            )
        classes = specs["labels"].classes
        if len(classes) != 1 and kind != "regression":
            return Task("classification", "labels", "scores", ranked=True, classes=classes)
        if len(classes) > 1:
            raise BadRequest(f"the version has {len(classes)} classes, and gives no number", "task")
        if kind is None:
            raise BadRequest(
                "its one score may be a number or the probability of a class; set the option "
                "`task` to regression or classification"
            )
        spec = TensorSpec("scores", "FP32", ())
    if not _is_single(spec):
        return _task_of_scores(spec, kind)
    if kind == "regression" and spec.datatype in TEXTS:
        raise BadRequest(f"the output {spec.name} holds text, so it is no regression", "task")
    is_number = spec.datatype in FLOATS and not _is_label(spec)
    if kind == "regression" or (is_number and not kind and not _holds_scores(spec)):
        return Task("regression", spec.name)
    if is_number:
        return Task("classification", scores=spec.name, classes=spec.classes or (0, 1))
    scores = [each for each in specs.values() if each is not spec and _holds_scores(each)]
    scores = [each for each in scores if "prob" in each.name.lower()] or scores
    if len(scores) != 1:
        return Task("classification", spec.name, classes=spec.classes)
    classes = spec.classes or scores[0].classes
    if spec.name == "class_index" and scores[0].shape:
        classes = tuple(range(scores[0].shape[0]))
    return Task("classification", spec.name, scores[0].name, classes=classes)


def _task_of_scores(spec: TensorSpec, kind: TaskKind | None) -> Task:
    """Return the task of an output that has several values a row."""
    if kind == "regression" or spec.datatype not in FLOATS or len(spec.shape) != 1:
        raise BadRequest(
            f"the output {spec.name} is {spec}; only one class or number a row can be judged"
        )
    # The table runtimes give this name to several targets, and never to the scores of classes.
    if not kind and spec.name == "prediction":
        raise BadRequest(
            f"the output prediction is {spec}, which may be several targets; if it holds a score "
            "for each class, set the option `task` to classification"
        )
    classes = spec.classes or spec.columns or tuple(range(spec.shape[0]))
    return Task("classification", scores=spec.name, classes=classes)


def _is_single(spec: TensorSpec) -> bool:
    return math.prod(spec.shape) == 1 and -1 not in spec.shape


def _lists_classes(spec: TensorSpec) -> bool:
    return bool(spec.classes) and _is_single(spec) and spec.datatype not in FLOATS


def _is_label(spec: TensorSpec) -> bool:
    return spec.name in _LABEL_NAMES and _is_single(spec)


def _holds_scores(spec: TensorSpec) -> bool:
    named = is_score_name(spec.name) or bool(spec.classes and not _is_label(spec))
    return spec.datatype in FLOATS and len(spec.shape) <= 1 and named


def listed(names: Iterable[Label]) -> str:
    """Return the first few names, for a message."""
    shown = [text_of(name)[:40] for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:10], "…"]) or "none"
