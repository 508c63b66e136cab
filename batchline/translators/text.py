"""Translators that take a text, or a pair of texts, and give labels or a score."""

from pathlib import Path

import msgspec

from batchline.core.errors import InvalidOutput
from batchline.core.parameters import ParameterSpec
from batchline.core.signature import Signature, TensorSpec
from batchline.core.tensors import Tensors
from batchline.core.translator import Item, Translator
from batchline.translators.files import find_file, read_json
from batchline.translators.model import bad_option, choose_output, listed, read_model_config
from batchline.translators.options import RerankingOptions, TextClassificationOptions
from batchline.translators.scores import TopLabels, activate
from batchline.translators.tokens import Tokens


class Texts(Translator):
    """The preprocessing that every text translator shares. It leaves `encoding` in the state."""

    inputs: tuple[str, ...] = ("text",)

    def take_texts(
        self, path: Path, model: Signature, outputs: tuple[TensorSpec, ...], *own: ParameterSpec
    ) -> Signature:
        """Load the tokenizer, and return the caller's signature."""
        self.tokens = Tokens(self.options, path, model)
        inputs = tuple(TensorSpec(name, "STRING", ()) for name in self.inputs)
        return Signature(inputs, outputs, (*own, self.tokens.parameter, *model.parameters))

    def texts(self, item: Item) -> dict[str, str]:
        return {name: item.inputs[name].item() for name in self.inputs}

    def preprocess(self, item: Item) -> Tensors:
        encoding = self.tokens.encode(self.texts(item), item.parameters["truncation"])
        item.state["encoding"] = encoding
        return self.tokens.tensors(encoding)


class TextClassification(Texts):
    """A text in, its best labels and their scores out."""

    Options = TextClassificationOptions

    def load(self, path: Path, model: Signature) -> Signature:
        if self.options.pairs:
            self.inputs = ("text", "text_pair")
        self._top = TopLabels(self.options, path, model)
        return self.take_texts(path, model, self._top.outputs, self._top.parameter)

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        return self._top(item, outputs)


class Reranking(Texts):
    """A query and a text in, a score out: the higher, the better the text answers."""

    Options = RerankingOptions
    inputs = ("query", "text")

    def load(self, path: Path, model: Signature) -> Signature:
        self._output = choose_output(model, self.options.output, (0, 1), ["logits"])
        if self._output.shape not in ((), (1,), (-1,)):
            raise bad_option("output", f"expected one score, got {listed([self._output])}")
        self._activation = self.options.activation or _saved_activation(path)
        return self.take_texts(path, model, (TensorSpec("score", "FP32", ()),))

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        score = outputs[self._output.name]
        if score.size != 1:
            raise InvalidOutput(f"expected one score, got {score.size}", self._output.name)
        return {"score": activate(score.ravel(), self._activation).reshape(())}


class _CrossEncoderConfig(msgspec.Struct):
    activation_fn: str | None = None


def _saved_activation(folder: Path) -> str:
    saved = read_json(find_file(folder, "config_sentence_transformers.json"), _CrossEncoderConfig)
    name = saved.activation_fn or read_model_config(folder).reranker_activation or "Sigmoid"
    if not name.endswith(("Sigmoid", "Identity")):
        raise bad_option("activation", f"the model was saved with {name}; choose sigmoid or none")
    return "sigmoid" if name.endswith("Sigmoid") else "none"
