"""Turns a model's outputs into scores, and scores into labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Array, Tensors, object_array
from batchline.core.errors import InvalidOutput
from batchline.core.interfaces.translator import Item
from batchline.translators.model import bad_option, choose_output, read_labels, read_model_config
from batchline.translators.options import ImageClassificationOptions, TextClassificationOptions

LABELS = TensorSpec("labels", "STRING", (-1,))
SCORES = TensorSpec("scores", "FP32", (-1,))
# How far rounding may move a probability, or a sum of them.
_ROUNDING = 2e-3
# By the `problem_type` of a Hugging Face config.json.
_FOR_PROBLEM = {"regression": "none", "multi_label_classification": "sigmoid"}
_ADD_ACTIVATION = (
    "register it again with the translator's option `activation: softmax`, or "
    "`activation: sigmoid` for one number"
)


def activate(values: Array, activation: str) -> Array:
    """Apply an activation over the last axis, and return the scores in FP64."""
    scores: Array = values.astype(np.float64)
    if activation == "softmax":
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    elif activation == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    if np.isnan(scores).any():
        raise InvalidOutput("the model's scores hold NaN, so no label can be chosen")
    return scores


def names_of(labels: Sequence[str], classes: Array) -> Array:
    """Return the label of each class, or its number if the version has no labels."""
    numbers = classes.tolist()
    if labels and not all(0 <= number < len(labels) for number in numbers):
        raise InvalidOutput(f"the model gave a class outside the {len(labels)} labels")
    return object_array([labels[n] if labels else str(n) for n in numbers], [len(numbers)])


def as_probabilities(scores: Array, output: str, remedy: str = _ADD_ACTIVATION) -> Array:
    """Clip scores to 0 to 1. Raise InvalidOutput if more than rounding puts one outside."""
    if not _are_probabilities(scores):
        raise InvalidOutput(
            f"the model gave {scores.min():.4g} to {scores.max():.4g}, which are not "
            f"probabilities; if they are logits, {remedy}",
            output,
        )
    return scores.clip(0, 1)


def _are_probabilities(scores: Array) -> bool:
    return not scores.size or bool(scores.min() >= -_ROUNDING and scores.max() <= 1 + _ROUNDING)


def _fixed_sum(trials: Sequence[Array]) -> float | None:
    """Return the sum that all rows share, or None if they differ or a number is negative."""
    if not trials or any(values.min() < -_ROUNDING for values in trials):
        return None
    sums = np.concatenate([values.sum(-1).ravel() for values in trials])
    return float(sums.mean()) if np.allclose(sums, sums.mean(), rtol=_ROUNDING) else None


class Classes:
    """Turns an output that has one number for each class into scores.

    With two labels and one number, that is the second label's score. `for_logits` is the activation
    that applies if the output turns out to hold logits. With `raw`, the scores need not be
    probabilities, as those of a regression are not.
    """

    def __init__(
        self,
        output: TensorSpec,
        labels: Sequence[str],
        activation: str,
        *,
        for_logits: str = "softmax",
        raw: bool = False,
    ) -> None:
        self.output, self.labels, self.activation = output, tuple(labels), activation
        self._for_logits, self._raw = for_logits, raw
        # Whether the model's graph ends in an activation. It is set when a version is loaded.
        self.in_graph = False
        width = output.shape[-1] if output.shape else 1
        if width != -1 and not self._matches(width):
            message = f"there are {len(labels)} labels, but {output.name} has {width} classes"
            raise bad_option("labels", message)
        if width == 1 and activation == "softmax":
            raise bad_option("activation", "softmax of one number is always 1; use sigmoid")
        own = tuple(map(str, output.classes))
        if own != self.labels and sorted(own) == sorted(self.labels):
            message = f"the model has these classes in another order: {', '.join(own[:20])}"
            raise bad_option("labels", message)

    def scores(self, outputs: Tensors) -> Array:
        """Return one item's score for each class, given the model's outputs."""
        scores = activate(np.atleast_1d(outputs[self.output.name]), self.activation)
        width = scores.shape[-1]
        if not self._matches(width):
            message = f"expected {len(self.labels)} classes, got {width}"
            raise InvalidOutput(message, self.output.name)
        if self.activation == "none" and not self._raw:
            scores = as_probabilities(scores, self.output.name)
        return np.concatenate([1 - scores, scores], -1) if width < len(self.labels) else scores

    def activation_shown_by(self, trials: Sequence[Array]) -> str | None:
        """Return the activation that suits the output's values in some trials, or None."""
        if self._for_logits == "none":
            return "none"
        tried = [np.atleast_1d(trial).astype(np.float64) for trial in trials]
        tried = [values for values in tried if values.size and np.isfinite(values).all()]
        single = self.output.shape in ((), (1,)) or any(v.shape[-1] == 1 for v in tried)
        for_logits = "sigmoid" if single else self._for_logits
        total = None if single else _fixed_sum(tried)
        if total is not None and abs(total - 1) <= _ROUNDING:
            return "none"
        if self.output.name == "logits":
            return for_logits
        if all(map(_are_probabilities, tried)):
            return "none" if self.output.name == "probabilities" else None
        # Percentages and counts of votes have a fixed sum too, and are not logits.
        return for_logits if total is None else None

    def _matches(self, width: int) -> bool:
        return len(self.labels) in (0, width) or (width, len(self.labels)) == (1, 2)


class TopLabels:
    """Picks one item's best labels and their scores, best first."""

    def __init__(
        self,
        options: ImageClassificationOptions | TextClassificationOptions,
        folder: Path,
        model: Signature,
    ) -> None:
        output = choose_output(model, options.output, (0, 1), ["logits", "probabilities"])
        problem = read_model_config(folder).problem_type
        for_logits = _FOR_PROBLEM.get(problem or "", "softmax")
        self.classes = Classes(
            output,
            options.labels or read_labels(folder) or tuple(map(str, output.classes)),
            options.activation or _usual_activation(output, for_logits),
            for_logits=for_logits,
            raw="none" in (options.activation, for_logits),
        )
        self.outputs = (labels_output(self.classes.labels), SCORES)
        self.parameter = ParameterSpec(
            "top_k", "integer", options.top_k, min=1, description="The most labels to return"
        )

    def __call__(self, item: Item, outputs: Tensors) -> Tensors:
        scores = self.classes.scores(outputs)
        best = np.argsort(-scores, kind="stable")[: item.parameters["top_k"]]
        return {"labels": names_of(self.classes.labels, best), "scores": scores[best]}


def labels_output(labels: Sequence[str]) -> TensorSpec:
    """Return the spec of the output `labels`, with the classes that it can hold."""
    return replace(LABELS, classes=tuple(labels))


def _usual_activation(output: TensorSpec, for_logits: str) -> str:
    """Guess the activation from the output's name and shape, for a version that states none."""
    if for_logits == "none" or any(w in output.name.lower() for w in ("prob", "softmax")):
        return "none"
    return "sigmoid" if output.shape in ((), (1,)) else for_logits
