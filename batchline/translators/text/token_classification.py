"""Implements the `token-classification` translator."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Encoding

from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import InvalidOutput
from batchline.core.interfaces.translator import Item
from batchline.translators.model import choose_output, read_labels
from batchline.translators.options import TokenClassificationOptions
from batchline.translators.scores import LABELS, SCORES, Classes, names_of
from batchline.translators.text.classification import TextTranslator


@dataclass(slots=True)
class _Span:
    label: str
    scores: list[float]
    start: int
    end: int


class TokenClassification(TextTranslator):
    """Takes a text, and returns its labelled spans in order. Offsets count Unicode code points."""

    Options = TokenClassificationOptions

    def load(self, path: Path, model: Signature) -> Signature:
        output = choose_output(model, self.options.output, [2], ["logits"])
        labels, activation = self.options.labels or read_labels(path), self.options.activation
        self.classes = self._classes = Classes(
            output, labels, activation or "softmax", raw=activation == "none"
        )
        offsets = [TensorSpec(name, "INT64", (-1,)) for name in ("starts", "ends")]
        outputs = (TensorSpec("words", "STRING", (-1,)), LABELS, SCORES, *offsets)
        return self.take_texts(path, model, outputs)

    def postprocess(self, item: Item, outputs: Tensors) -> Mapping[str, Any]:
        text, encoding = item.inputs["text"].item(), item.state["encoding"]
        scores = self._classes.scores(outputs)
        if len(scores) < len(encoding):
            raise InvalidOutput(f"the model returned {len(scores)} rows for {len(encoding)} tokens")
        spans = self._tokens(encoding, scores[: len(encoding)])
        if self.options.aggregation != "none":
            spans = list(_joined(spans))
        spans = [span for span in spans if span.label not in self.options.ignore]
        for span in spans:
            # Some tokenizers count the space before a word as part of it.
            span.start = span.end - len(text[span.start : span.end].lstrip())
        return {
            "words": [text[span.start : span.end] for span in spans],
            "labels": [span.label for span in spans],
            "scores": [fmean(span.scores) for span in spans],
            "starts": [span.start for span in spans],
            "ends": [span.end for span in spans],
        }

    def _tokens(self, encoding: Encoding, scores: Array) -> list[_Span]:
        """Return a span for each token, or for each word with the aggregation `first`."""
        labels = names_of(self._classes.labels, scores.argmax(1))
        spans: list[_Span] = []
        previous = None
        for label, score, word, (start, end) in zip(
            labels, scores.max(1).tolist(), encoding.word_ids, encoding.offsets, strict=True
        ):
            if word is None:
                continue
            if word == previous and self.options.aggregation == "first":
                spans[-1].end = end
            else:
                spans.append(_Span(label, [score], start, end))
            previous = word
        return spans


def _joined(tokens: Iterable[_Span]) -> Iterator[_Span]:
    """Join tokens into spans by their tags: B, I, E or L, and S or U. No tag counts as I."""
    current = None
    closed = False
    for token in tokens:
        tagged = token.label[:2] in ("B-", "I-", "E-", "L-", "S-", "U-")
        tag, label = (token.label[0], token.label[2:]) if tagged else ("I", token.label)
        if current and not closed and current.label == label and tag in "IEL":
            current.scores += token.scores
            current.end = token.end
        else:
            if current:
                yield current
            current = _Span(label, token.scores, token.start, token.end)
        closed = tag in "ELSU"
    if current:
        yield current
