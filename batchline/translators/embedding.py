"""The translator that makes one vector of a text."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from batchline.core.errors import InvalidInput
from batchline.core.parameters import ParameterSpec
from batchline.core.signature import Signature, TensorSpec
from batchline.core.tensors import Array, Tensors
from batchline.core.translator import Item
from batchline.translators.model import bad_option, choose_output
from batchline.translators.options import TextEmbeddingOptions
from batchline.translators.sentence_modules import read_sentence_modules
from batchline.translators.text import Texts

_POOLING: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "max": lambda tokens: tokens.max(0),
    "cls": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
}
_USAGE = TensorSpec("prompt_tokens", "INT32", (), optional=True)


class TextEmbedding(Texts):
    """A text in, its vector out."""

    Options = TextEmbeddingOptions

    def load(self, path: Path, model: Signature) -> Signature:
        options: TextEmbeddingOptions = self.options
        usual = ["sentence_embedding", "last_hidden_state", "token_embeddings"]
        self._output = choose_output(
            model, options.output, [2] if options.pooling else [1, 2], usual
        )
        self._saved = saved = read_sentence_modules(path)
        self._pooling = options.pooling or saved.pooling
        width = self._output.shape[-1]
        if len(self._output.shape) == 2:
            if self._pooling not in _POOLING:
                message = f"the model was saved with {self._pooling}; choose {', '.join(_POOLING)}"
                raise bad_option("pooling", message)
            width = len(saved.dense[-1].weight) if saved.dense else width
        normalize = saved.normalize if options.normalize is None else options.normalize
        prefix = saved.prefix if options.prefix is None else options.prefix
        if prefix and not saved.pools_prefix:
            raise bad_option("prefix", "include_prompt: false is not supported with a prefix")
        return self.take_texts(
            path,
            model,
            (TensorSpec("embedding", "FP32", (width,)), _USAGE),
            ParameterSpec("normalize", "boolean", normalize, description="Scale to length 1"),
            ParameterSpec("prefix", "string", prefix, description="Put before the text"),
            ParameterSpec("usage", "boolean", False, description="Also return prompt_tokens"),
        )

    def texts(self, item: Item) -> dict[str, str]:
        if item.parameters["prefix"] and not self._saved.pools_prefix:
            raise InvalidInput("this model takes no prefix", "parameters.prefix")
        return {"text": item.parameters["prefix"] + item.inputs["text"].item()}

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        vector = outputs[self._output.name].astype(np.float32, copy=False)
        count = len(item.state["encoding"])
        if vector.ndim == 2:
            vector = _POOLING[self._pooling](vector[:count])
            for layer in self._saved.dense:
                vector = layer(vector)
        if item.parameters["normalize"]:
            vector = vector / max(np.sqrt(np.square(vector).sum()), 1e-12)
        usage = {_USAGE.name: np.array(count)} if item.parameters["usage"] else {}
        return {"embedding": vector, **usage}
