"""A model's numbers to scores, and scores to labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from batchline.core.errors import InvalidOutput
from batchline.core.parameters import ParameterSpec
from batchline.core.signature import Signature, TensorSpec
from batchline.core.tensors import Array, Tensors, object_array
from batchline.core.translator import Item
from batchline.translators.model import bad_option, choose_output, read_labels, read_model_config
from batchline.translators.options import ImageClassificationOptions, TextClassificationOptions

LABELS = TensorSpec("labels", "STRING", (-1,))
SCORES = TensorSpec("scores", "FP32", (-1,))


def activate(values: Array, activation: str) -> Array:
    """Scores in FP64, over the last axis."""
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
    """The label of each class; its number where the version has no labels."""
    numbers = classes.tolist()
    if labels and not all(0 <= number < len(labels) for number in numbers):
        raise InvalidOutput(f"the model gave a class outside the {len(labels)} labels")
    return object_array([labels[n] if labels else str(n) for n in numbers], [len(numbers)])


class Classes:
    """An output with a number a class. One number for two labels is the second one's score."""

    def __init__(self, output: TensorSpec, labels: Sequence[str], activation: str) -> None:
        self.output, self.labels, self._activation = output, labels, activation
        width = output.shape[-1] if output.shape else 1
        if width != -1 and not self._matches(width):
            message = f"there are {len(labels)} labels, but {output.name} has {width} classes"
            raise bad_option("labels", message)
        if width == 1 and activation == "softmax":
            raise bad_option("activation", "softmax of one number is always 1; use sigmoid")

    def scores(self, outputs: Tensors) -> Array:
        scores = activate(np.atleast_1d(outputs[self.output.name]), self._activation)
        width = scores.shape[-1]
        if not self._matches(width):
            message = f"expected {len(self.labels)} classes, got {width}"
            raise InvalidOutput(message, self.output.name)
        return np.concatenate([1 - scores, scores], -1) if width < len(self.labels) else scores

    def _matches(self, width: int) -> bool:
        return len(self.labels) in (0, width) or (width, len(self.labels)) == (1, 2)


class TopLabels:
    """The best labels of one item and their scores, best first."""

    outputs = (LABELS, SCORES)

    def __init__(
        self,
        options: ImageClassificationOptions | TextClassificationOptions,
        folder: Path,
        model: Signature,
    ) -> None:
        output = choose_output(model, options.output, (0, 1), ["logits", "probabilities"])
        activation = options.activation or _usual_activation(output, folder)
        self._classes = Classes(output, options.labels or read_labels(folder), activation)
        self.parameter = ParameterSpec(
            "top_k", "integer", options.top_k, min=1, description="The most labels to return"
        )

    def __call__(self, item: Item, outputs: Tensors) -> Tensors:
        scores = self._classes.scores(outputs)
        best = np.argsort(-scores, kind="stable")[: item.parameters["top_k"]]
        return {"labels": names_of(self._classes.labels, best), "scores": scores[best]}


def _usual_activation(output: TensorSpec, folder: Path) -> str:
    problem = read_model_config(folder).problem_type
    if problem == "regression" or any(w in output.name.lower() for w in ("prob", "softmax")):
        return "none"
    alone = output.shape in ((), (1,))
    return "sigmoid" if alone or problem == "multi_label_classification" else "softmax"
