"""Turns one text, or a pair of texts, into a model's token tensors."""

from pathlib import Path

import numpy as np
from tokenizers import Encoding

from batchline.core.data import text_extras as extras
from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import DTYPES, Tensors, cast, object_array
from batchline.core.errors import InvalidConfig, InvalidInput
from batchline.translators.model import bad_option, listed
from batchline.translators.options import TextOptions
from batchline.translators.text.sentence_files import read_sentence_encoder
from batchline.translators.text.tokenizer import read_max_tokens, read_tokenizer, stated_max_tokens
from batchline.translators.text.tokenizer_config import check_tokenizer_config

MAX_CHARACTERS = 1_000_000
# Each input that can be fed, with the part of an encoding that it takes.
_PARTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TextEncoder:
    """Tokenizes and truncates texts for one version. Only one thread may use it at a time."""

    def __init__(self, options: TextOptions, folder: Path, model: Signature) -> None:
        self._options, self._folder = options, folder
        self._tokenizer = read_tokenizer(folder, options.tokenizer)
        self._lower = read_sentence_encoder(folder).do_lower_case
        self._inputs = _token_inputs(model)
        self._fixed = max(spec.shape[0] for spec in self._inputs.values())
        self.max_tokens = options.max_tokens or read_max_tokens(folder)
        if self._fixed != -1:
            if "attention_mask" not in self._inputs:
                raise InvalidConfig("a fixed length needs an input attention_mask", "translator")
            self.max_tokens = min(self.max_tokens, self._fixed)
        if self.max_tokens <= self._tokenizer.num_special_tokens_to_add(True) + 1:
            raise bad_option("max_tokens", f"{self.max_tokens} leaves no room for text")
        self.parameter = ParameterSpec(
            "truncation",
            "string",
            options.truncation,
            choices=("error", "end", "start"),
            description=f"Past {self.max_tokens} tokens: refuse, or cut off the end or the start",
        )

    def check_declared(self) -> None:
        """Raise InvalidConfig if text would be split or cut by a rule that nothing states."""
        options, folder = self._options, self._folder
        read_sentence_encoder(folder, strict=True)
        if not options.tokenizer:
            check_tokenizer_config(folder, self._tokenizer)
        stated = options.max_tokens or self._fixed != -1 or stated_max_tokens(folder)
        if options.truncation != "error" and not stated:
            problem = "no file says where to cut a long text; add a line such as `max_tokens: 512`"
            raise bad_option("max_tokens", problem)

    def encode(self, texts: dict[str, str], truncation: str, limit: int | None = None) -> Encoding:
        """Tokenize one or two texts, keyed by their inputs' names, into at most `max_tokens`.

        A caller's `limit` may lower that.
        """
        most = min(self.max_tokens, limit or self.max_tokens)
        if most <= self._tokenizer.num_special_tokens_to_add(True) + 1:
            place = f"parameters.{extras.MAX_TOKENS.name}"
            raise InvalidInput(f"{most} leaves no room for text", place)
        parts = [self._as_read(name, text) for name, text in texts.items()]
        encoding = self._tokenizer.encode(parts[0], parts[1] if parts[1:] else None)
        longest = max(texts, key=lambda name: len(texts[name]))
        if not len(encoding):
            raise InvalidInput("the text has no tokens", longest)
        if len(encoding) <= most:
            return encoding
        if truncation == "error":
            raise InvalidInput(
                f"{len(encoding)} tokens are more than the model's {most}; shorten the "
                'text, or set the parameter truncation to "end" or "start"',
                longest,
            )
        if len(parts) == 2:
            parts = self._shortened(parts, encoding, truncation)
        side = "right" if truncation == "end" else "left"
        self._tokenizer.enable_truncation(most, direction=side)
        try:
            return self._tokenizer.encode(parts[0], parts[1] if parts[1:] else None)
        finally:
            self._tokenizer.no_truncation()

    def first_tokens(self, name: str, text: str, count: int) -> str:
        """Return the part of an input's text that its first `count` tokens cover."""
        text = self._as_read(name, text)
        spans = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: spans[count - 1][1]] if len(spans) > count else text

    def describe(self, name: str, text: str, add_special_tokens: bool) -> Tensors:
        """Return all the tokens of an input's text, as the answer to a question."""
        text = self._as_read(name, text)
        encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        # The tokenizer counts characters. In UTF-8, each begins at a byte that is not 10xxxxxx.
        data = np.frombuffer(text.encode() + b"\0", np.uint8)
        spans = np.flatnonzero(data >> 6 != 2)[np.array(encoding.offsets, int).reshape(-1, 2)]
        added = np.flatnonzero(encoding.special_tokens_mask)
        spans[added] = -1
        return {
            extras.READ_TEXT.name: object_array([text], []),
            extras.TOKENS.name: np.column_stack([np.array(encoding.ids, int), spans]),
            extras.ADDED_TOKENS.name: np.array(encoding.tokens, object)[added],
        }

    def tensors(self, encoding: Encoding) -> Tensors:
        """Return the model's inputs for an encoding, padded if the model's length is fixed."""
        tensors = {}
        for role, spec in self._inputs.items():
            values = getattr(encoding, _PARTS[role]) if role in _PARTS else range(len(encoding))
            array = np.array(values, bool if spec.datatype == "BOOL" else np.int64)
            array = cast(array, spec.datatype)
            if self._fixed != -1:
                array = np.append(array, np.zeros(self._fixed - len(array), DTYPES[spec.datatype]))
            tensors[spec.name] = array
        return tensors

    def _as_read(self, name: str, text: str) -> str:
        if len(text) > MAX_CHARACTERS:
            raise InvalidInput(f"the text has more than {MAX_CHARACTERS} characters", name)
        return text.lower() if self._lower else text

    def _shortened(self, pair: list[str], encoding: Encoding, truncation: str) -> list[str]:
        """Cut both texts to a little more than is kept, with the longer one still the longer.

        The tokenizer would pair each piece cut from one with each piece cut from the other.
        """
        spans: tuple[list[tuple[int, int]], ...] = ([], [])
        for which, span in zip(encoding.sequence_ids, encoding.offsets, strict=True):
            if which is not None:
                spans[which].append(span)
        shortened = []
        for text, own, other in zip(pair, spans, reversed(spans), strict=True):
            keep = self.max_tokens + (128 if len(own) > len(other) else 64)
            if len(own) > keep:
                text = text[: own[keep][0]] if truncation == "end" else text[own[-keep][0] :]
            shortened.append(text)
        return shortened


def _token_inputs(model: Signature) -> dict[str, TensorSpec]:
    """Return the model's inputs that the tokenizer feeds, by their roles, such as `input_ids`."""
    roles = {spec.name: spec for spec in model.inputs if spec.name in (*_PARTS, "position_ids")}
    if len(model.inputs) == 1:
        roles = {"input_ids": model.inputs[0]}
    unfed = [spec for spec in model.inputs if spec not in roles.values() and spec.required]
    if unfed or "input_ids" not in roles or any(len(spec.shape) != 1 for spec in roles.values()):
        raise InvalidConfig(
            "expected a model that takes input_ids, and perhaps attention_mask, token_type_ids "
            f"and position_ids, each with one axis; it takes {listed(model.inputs)}. "
            "A signature can rename them with `tensor`",
            "translator",
        )
    return roles
