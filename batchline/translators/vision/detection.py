"""Implements the `object-detection` translator."""

from pathlib import Path

import numpy as np

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import InvalidOutput
from batchline.core.interfaces.translator import Item
from batchline.translators.model import bad_option, listed, read_labels, read_model_config
from batchline.translators.options import ObjectDetectionOptions
from batchline.translators.scores import SCORES, activate, as_probabilities, labels_output, names_of
from batchline.translators.vision.classification import IMAGE, ImageTranslator
from batchline.translators.vision.pixels import Geometry

# Left, top, right and bottom in the model's pixels; classes; scores.
Found = tuple[Array, Array, Array]

MAX_YOLO_BOXES = 300
# The last class of these types of model is "no object".
_WITH_NO_OBJECT = ("detr", "yolos", "table-transformer")
_REMEDY = "export the model with its last sigmoid, or ship a translator of your own"


class ObjectDetection(ImageTranslator):
    """Takes an image file, and returns boxes in its pixels with labels and scores, best first."""

    Options = ObjectDetectionOptions

    def load(self, path: Path, model: Signature) -> Signature:
        super().load(path, model)
        self._labels = self.options.labels or read_labels(path)
        self._format = _format_of(model, self.options.format)
        if self._format != "boxes" and not self._labels:
            raise bad_option("labels", "are needed, to tell the classes from the other numbers")
        if self._format == "detr" and read_model_config(path).model_type in _WITH_NO_OBJECT:
            width = next(spec.shape[-1] for spec in model.outputs if spec.name == "logits")
            if width == len(self._labels):
                raise bad_option("labels", 'leave out the last, which stands for "no object"')
        threshold = ParameterSpec(
            "threshold", "number", self.options.threshold, 0, 1, description="Boxes score above it"
        )
        outputs = (TensorSpec("boxes", "FP32", (-1, 4)), labels_output(self._labels), SCORES)
        return Signature((IMAGE,), outputs, (threshold, *model.parameters))

    def check_declared(self) -> None:
        self._pixels.check_declared(yolo=self._format == "yolo")

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        geometry: Geometry = item.state["geometry"]
        threshold = item.parameters["threshold"]
        if self._format == "detr":
            boxes, classes, scores = self._read_detr(outputs, geometry)
        elif self._format == "yolo":
            boxes, classes, scores = self._read_yolo(*outputs.values(), threshold=threshold)
        else:
            boxes, classes = outputs["boxes"], outputs["labels"].astype(int)
            scores = as_probabilities(activate(outputs["scores"], "none"), "scores", _REMEDY)
        best = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > threshold)]
        boxes = geometry.to_original(boxes[best])
        if self._format == "yolo":
            boxes = boxes.clip(0, np.tile(geometry.original, 2))
        labels = names_of(self._labels, classes[best])
        return {"boxes": boxes, "labels": labels, "scores": scores[best]}

    def _read_detr(self, outputs: Tensors, geometry: Geometry) -> Found:
        logits = outputs["logits"]
        boxes = _corners(outputs["pred_boxes"]) * np.tile(geometry.seen, 2)
        queries, width = logits.shape
        if width == len(self._labels) + 1:
            # The last class is "no object".
            scores = activate(logits, "softmax")[:, :-1]
            return boxes, scores.argmax(1), scores.max(1)
        if width != len(self._labels):
            raise InvalidOutput(f"{width} classes do not fit {len(self._labels)} labels", "logits")
        # DETR's descendants score each class by itself.
        scores = activate(logits, "sigmoid").ravel()
        best = np.argsort(-scores, kind="stable")[:queries]
        return boxes[best // width], best % width, scores[best]

    def _read_yolo(self, output: Array, *, threshold: float) -> Found:
        if len(output) != 4 + len(self._labels):
            rows = f"4 rows and one for each of {len(self._labels)} labels"
            raise InvalidOutput(f"expected {rows}, got shape {list(output.shape)}")
        boxes = _corners(output[:4].T)
        every = as_probabilities(activate(output[4:], "none"), "scores", _REMEDY)
        classes, scores = every.argmax(0), every.max(0)
        waiting = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > threshold)]
        kept: list[int] = []
        while waiting.size and len(kept) < MAX_YOLO_BOXES:
            best, waiting = waiting[0], waiting[1:]
            kept.append(best)
            covered = _overlap(boxes[best], boxes[waiting]) > self.options.iou
            waiting = waiting[~(covered & (classes[waiting] == classes[best]))]
        return boxes[kept], classes[kept], scores[kept]


def _format_of(model: Signature, chosen: str | None) -> str:
    ranks = {spec.name: len(spec.shape) for spec in model.outputs}
    fits = {
        "detr": ranks.get("logits") == ranks.get("pred_boxes") == 2,
        "boxes": [ranks.get(name) for name in ("boxes", "labels", "scores")] == [2, 1, 1],
        "yolo": list(ranks.values()) == [2],
    }
    for name in [chosen] if chosen else fits:
        if fits[name]:
            return name
    raise bad_option(
        "format",
        "expected logits and pred_boxes (detr); boxes, labels and scores (boxes); or one matrix "
        f"(yolo); the model has {listed(model.outputs)}",
    )


def _corners(centred: Array) -> Array:
    centre, size = np.split(centred.astype(np.float64), 2, axis=1)
    return np.hstack([centre - size / 2, centre + size / 2])


def _overlap(box: Array, others: Array) -> Array:
    """Return the intersection over union of one box with each of the others."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    both = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    ratio: Array = shared / np.maximum(both - shared, 1e-12)
    return ratio
