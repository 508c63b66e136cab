"""Implements the `text-embedding` translator."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from batchline.core.data import text_extras as extras
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import InvalidInput
from batchline.core.interfaces.translator import Item
from batchline.translators.model import bad_option, choose_output
from batchline.translators.options import TextEmbeddingOptions
from batchline.translators.text.classification import TextTranslator
from batchline.translators.text.sentence_files import read_sentence_model
from batchline.translators.text.sentence_modules import normalized, read_sentence_modules

_POOLING: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "max": lambda tokens: tokens.max(0),
    "cls": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
}
_USAGE = TensorSpec("prompt_tokens", "INT32", (), optional=True)


class TextEmbedding(TextTranslator):
    """Takes a text, and returns its embedding as one vector."""

    Options = TextEmbeddingOptions

    def load(self, path: Path, model: Signature) -> Signature:
        options: TextEmbeddingOptions = self.options
        usual = ["sentence_embedding", "last_hidden_state", "token_embeddings"]
        self._output = choose_output(
            model, options.output, [2] if options.pooling else [1, 2], usual
        )
        whole = read_sentence_model(path)
        if whole.truncate_dim and not options.dimensions:
            raise bad_option(
                "dimensions",
                "the model was saved with truncate_dim; "
                f"register it with `dimensions: {whole.truncate_dim}`",
            )
        self._prompts = whole.prompts
        self._saved = saved = read_sentence_modules(path)
        # A version that was stored with neither is pooled by the mean.
        self._pooling = options.pooling or saved.pooling or "mean"
        width = self._output.shape[-1]
        if len(self._output.shape) == 2:
            if self._pooling not in _POOLING:
                message = f"the model was saved with {self._pooling}; choose {', '.join(_POOLING)}"
                raise bad_option("pooling", message)
            width = saved.width or width
        width = min(width, options.dimensions or width)
        normalize = saved.normalize if options.normalize is None else options.normalize
        prefix = whole.prompt if options.prefix is None else options.prefix
        if prefix and not saved.pools_prefix:
            raise bad_option("prefix", "include_prompt: false is not supported with a prefix")
        return self.take_texts(
            path,
            model,
            (TensorSpec("embedding", "FP32", (width,)), _USAGE, extras.TRUNCATED),
            ParameterSpec("normalize", "boolean", normalize, description="Scale to length 1"),
            ParameterSpec("prefix", "string", prefix, description="Put before the text"),
            ParameterSpec("usage", "boolean", False, description="Also return prompt_tokens"),
            extras.REPORT_TRUNCATION,
        )

    def check_declared(self) -> None:
        super().check_declared()
        options, name = self.options, self._output.name
        saved = read_sentence_modules(self.folder, strict=True)
        if len(self._output.shape) == 2 and not (options.pooling or saved.pooling):
            raise bad_option(
                "pooling",
                "no file says how the tokens become one vector; take it from the model's card, as "
                "in `translator: {name: text-embedding, options: {pooling: mean}}`, or cls, max "
                "or last",
            )
        pooled = len(self._output.shape) == 1 and name != "sentence_embedding"
        if pooled and saved.width and not options.output:
            raise bad_option(
                "output",
                f"nothing says that {name} has been through the dense step of modules.json; "
                f"if it has, add `output: {name}`",
            )

    def texts(self, item: Item) -> dict[str, str]:
        prefix, place = item.parameters["prefix"], "parameters.prefix"
        if (name := item.parameters.get(extras.PROMPT_NAME.name)) is not None:
            place = f"parameters.{extras.PROMPT_NAME.name}"
            if name not in self._prompts:
                known = ", ".join(self._prompts)[:300] or "none"
                raise InvalidInput(f"no prompt {name[:80]!r}; the model has {known}", place)
            prefix = self._prompts[name] or ""
        if prefix and not self._saved.pools_prefix:
            raise InvalidInput("this model takes no prefix", place)
        return {"text": prefix + item.inputs["text"].item()}

    def info(self) -> dict[str, Any]:
        pools_here = len(self._output.shape) == 2
        pooling = self._pooling if pools_here else self._saved.pooling or "model"
        return super().info() | {extras.POOLING.name: pooling}

    def postprocess(self, item: Item, outputs: Tensors) -> Tensors:
        saved, encoding, asked = self._saved, item.state["encoding"], item.parameters
        vector = outputs[self._output.name].astype(np.float32, copy=False)
        if vector.ndim == 2:
            vector = vector[: len(encoding)]
            for step in (*saved.before_pooling, _POOLING[self._pooling], *saved.after_pooling):
                vector = step(vector)
        # The library cuts a vector after the saved steps, and before a caller's own normalising.
        kept = slice(self.options.dimensions)
        if asked["normalize"]:
            vector = normalized(vector if saved.normalize else vector[kept])
        results = {"embedding": vector[kept]}
        if asked["usage"]:
            results[_USAGE.name] = np.array(len(encoding))
        # A stored version's signature may lack this parameter.
        if asked.get(extras.REPORT_TRUNCATION.name):
            results[extras.TRUNCATED.name] = np.array(bool(encoding.overflowing))
        return results
