"""Implements `text-classification`, `reranking`, and the base class of the text translators."""

from pathlib import Path
from typing import Any

import numpy as np

from batchline.core.data import text_extras as extras
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Tensors
from batchline.core.errors import InvalidOutput
from batchline.core.interfaces.translator import Item
from batchline.translators.built_in import BuiltInTranslator
from batchline.translators.model import bad_option, choose_output, listed, read_model_config
from batchline.translators.options import RerankingOptions, TextClassificationOptions
from batchline.translators.scores import Classes, TopLabels
from batchline.translators.text.sentence_files import read_sentence_model
from batchline.translators.text.sentence_modules import check_no_steps, list_modules
from batchline.translators.text.tokens import TextEncoder


class TextTranslator(BuiltInTranslator):
    """Tokenizes an item's texts, for every text translator. It leaves `encoding` in the state."""

    inputs: tuple[str, ...] = ("text",)
    # Put before the first text.
    prompt = ""

    def take_texts(
        self, path: Path, model: Signature, outputs: tuple[TensorSpec, ...], *own: ParameterSpec
    ) -> Signature:
        """Load the tokenizer, and return the caller's signature."""
        self.folder = path
        self.tokens = TextEncoder(self.options, path, model)
        inputs = tuple(TensorSpec(name, "STRING", ()) for name in self.inputs)
        return Signature(inputs, outputs, (*own, self.tokens.parameter, *model.parameters))

    def check_declared(self) -> None:
        read_sentence_model(self.folder, strict=True)
        list_modules(self.folder, strict=True)
        self.tokens.check_declared()

    def texts(self, item: Item) -> dict[str, str]:
        """Return the item's texts to tokenize, by their inputs' names."""
        texts = {name: item.inputs[name].item() for name in self.inputs}
        texts[self.inputs[0]] = self.prompt + texts[self.inputs[0]]
        return texts

    def preprocess(self, item: Item) -> Tensors:
        limit = item.parameters.get(extras.MAX_TOKENS.name)
        encoding = self.tokens.encode(self.texts(item), item.parameters["truncation"], limit)
        item.state["encoding"] = encoding
        return self.tokens.tensors(encoding)

    def answer(self, item: Item) -> dict[str, Any]:
        question = item.parameters[extras.QUESTION.name]
        if question == "info":
            return self.info()
        return self.tokens.describe("text", self.texts(item)["text"], question == "tokens")

    def info(self) -> dict[str, Any]:
        """Return the answer to the question `info`."""
        return {extras.TOKEN_LIMIT.name: self.tokens.max_tokens}


class TextClassification(TextTranslator):
    """Takes a text or a pair of texts, and returns the best labels and their scores."""

    Options = TextClassificationOptions

    def load(self, path: Path, model: Signature) -> Signature:
        if self.options.pairs:
            self.inputs = ("text", "text_pair")
        if (saved := read_sentence_model(path)).model_type == "CrossEncoder":
            self.prompt = saved.prompt
        self._top = TopLabels(self.options, path, model)
        self.classes = self._top.classes
        return self.take_texts(path, model, self._top.outputs, self._top.parameter)

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        return self._top(item, outputs)


class Reranking(TextTranslator):
    """Takes a query and a text, and returns a score for how well the text answers the query."""

    Options = RerankingOptions
    inputs = ("query", "text")

    def load(self, path: Path, model: Signature) -> Signature:
        self._output = choose_output(model, self.options.output, (0, 1), ["logits"])
        if self._output.shape not in ((), (1,), (-1,)):
            raise bad_option("output", f"expected one score, got {listed([self._output])}")
        if self._output.name == "logits":
            check_no_steps(path)
        self.prompt = read_sentence_model(path).prompt
        saved = saved_activation(path)
        activation = self.options.activation or _reranking_activation(saved)
        self._named_logit = self._output.name == "logits" or saved is not None
        self.classes = self._score = Classes(
            self._output, (), activation, for_logits=activation, raw=True
        )
        return self.take_texts(path, model, (TensorSpec("score", "FP32", ()),))

    def check_declared(self) -> None:
        super().check_declared()
        name = self._output.name
        if not (self.options.activation or saved_activation(self.folder) or name == "logits"):
            raise bad_option(
                "activation",
                f"no file says what {name} holds; add `activation: sigmoid` if it is a logit, "
                "or `activation: none` to return it as it is",
            )

    def texts(self, item: Item) -> dict[str, str]:
        texts = super().texts(item)
        limit = item.parameters.get(extras.MAX_TEXT_TOKENS.name)
        if limit and limit < self.tokens.max_tokens:
            texts["text"] = self.tokens.first_tokens("text", texts["text"], limit)
        return texts

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        score = outputs[self._output.name]
        if score.size != 1:
            raise InvalidOutput(f"expected one score, got {score.size}", self._output.name)
        results = {"score": self._score.scores(outputs).reshape(())}
        if item.parameters.get(extras.DETAILS.name):
            encoding = item.state["encoding"]
            results[extras.TOKENS_READ.name] = np.array(len(encoding))
            results[extras.WAS_CUT.name] = np.array(bool(encoding.overflowing))
            # The activation `none` suits a logit that is wanted raw, and a probability too.
            raw = self._named_logit and not self._score.in_graph
            if raw or self._score.activation == "sigmoid":
                results[extras.LOGIT.name] = score.reshape(())
        return results


def saved_activation(folder: Path) -> str | None:
    """Return the name of the class that sentence-transformers would apply to the scores."""
    name = (
        read_sentence_model(folder).activation_fn or read_model_config(folder).reranker_activation
    )
    return name.rpartition(".")[2] if name else None


def _reranking_activation(saved: str | None) -> str:
    if saved not in (None, "Sigmoid", "Identity"):
        raise bad_option("activation", f"the model was saved with {saved}; choose sigmoid or none")
    return "none" if saved == "Identity" else "sigmoid"
