"""Implements the `image` and `image-classification` translators."""

from pathlib import Path

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Tensors
from batchline.core.interfaces.translator import Item
from batchline.translators.built_in import BuiltInTranslator
from batchline.translators.options import ImageClassificationOptions, ImageOptions
from batchline.translators.scores import TopLabels
from batchline.translators.vision.pixels import Pixels

IMAGE = TensorSpec("image", "BYTES", ())


class ImageTranslator(BuiltInTranslator):
    """Takes an image file, and returns the model's own outputs."""

    Options = ImageOptions
    parallel = True

    def load(self, path: Path, model: Signature) -> Signature:
        self._pixels = Pixels(self.options, path, model)
        return Signature((IMAGE,), model.outputs, model.parameters, model.any_parameters)

    def check_declared(self) -> None:
        self._pixels.check_declared()

    def preprocess(self, item: Item) -> Tensors:
        tensors, item.state["geometry"] = self._pixels(item.inputs["image"].item())
        return tensors


class ImageClassification(ImageTranslator):
    """Takes an image file, and returns its best labels and their scores."""

    Options = ImageClassificationOptions

    def load(self, path: Path, model: Signature) -> Signature:
        super().load(path, model)
        self._top = TopLabels(self.options, path, model)
        self.classes = self._top.classes
        return Signature((IMAGE,), self._top.outputs, (self._top.parameter, *model.parameters))

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        return self._top(item, outputs)
