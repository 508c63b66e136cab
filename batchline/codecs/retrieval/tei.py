"""Reads the requests of Text Embeddings Inference (TEI), and writes its replies."""

import re
from importlib.metadata import version as installed_version
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Raw

from batchline.codecs import strict_json
from batchline.codecs.retrieval.texts import (
    Option,
    default_truncation,
    pair_items,
    ranks,
    text_items,
    text_results,
)
from batchline.core.data import text_extras as extras
from batchline.core.data.generation import takes
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.reranking import reranks
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import BadRequest, TooLarge
from batchline.core.versions import Version

# Of all the texts of one request. The reply can take 70 bytes for each.
MAX_TOKENIZED_CHARACTERS = 500_000

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_TOKEN_IDS = re.compile(rb"\[\s*(\[\s*)?[0-9]")


class EmptyInput(BadRequest):
    """A request has no text. TEI gives this a status of its own."""


class TeiRequest(msgspec.Struct, forbid_unknown_fields=True):
    """A request of TEI's, which names no model."""

    def items(self, version: Version, limits: Limits) -> Items:
        raise NotImplementedError

    def reply(self, version: Version, results: Items) -> object:
        raise NotImplementedError


class _Truncating(TeiRequest, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["left", "Left", "right", "Right"] | None = None

    def truncation(self, version: Version) -> Option:
        """Return the translator's parameter. What the request leaves open, the version decides."""
        usual, side = default_truncation(version), None
        if self.truncate is False or (self.truncate is None and usual == "error"):
            side = "error"
        elif self.truncation_direction:
            side = "start" if self.truncation_direction.lower() == "left" else "end"
        elif self.truncate:
            side = "start" if usual == "start" else "end"
        return Option("truncate", "truncation", side)


class TeiRerank(_Truncating, kw_only=True):
    """A request to order texts by how well they answer a query."""

    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False

    def items(self, version: Version, limits: Limits) -> Items:
        if not self.texts:
            raise EmptyInput("cannot be empty", "texts")
        options = [self.truncation(version)]
        return pair_items(version, self.query, self.texts, options, "texts", limits)

    def reply(self, version: Version, results: Items) -> list[dict[str, Any]]:
        rows = text_results(results, [self.truncation(version)], "texts")
        return [
            {"index": at, "score": score} | ({"text": self.texts[at]} if self.return_text else {})
            for at, score in ranks(rows, self.raw_scores)
        ]


class TeiEmbed(_Truncating, kw_only=True):
    """A request for the embeddings of one or more texts."""

    inputs: str | list[str]
    normalize: bool = True
    prompt_name: str | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    # Hugging Face's client may send it.
    encoding_format: Literal["float"] | None = None

    def items(self, version: Version, limits: Limits) -> Items:
        if not _embeds(version):
            raise BadRequest(f"{version} does not turn a text into an embedding")
        rows = [{"text": text} for text in _texts(self.inputs, limits)]
        return text_items(version, rows, self._options(version), "inputs", limits)

    def reply(self, version: Version, results: Items) -> list[Array]:
        rows = text_results(results, self._options(version), "inputs")
        return [self._finished(row["embedding"].ravel().astype(np.float32)) for row in rows]

    def _options(self, version: Version) -> list[Option]:
        normalize = self.normalize if takes(version.signature, "normalize") else None
        return [
            self.truncation(version),
            Option("normalize", "normalize", normalize),
            Option.extra("prompt_name", extras.PROMPT_NAME, self.prompt_name),
        ]

    def _finished(self, vector: Array) -> Array:
        if (self.dimensions or 0) > vector.size:
            raise BadRequest(f"the model's vectors have only {vector.size}", "dimensions")
        kept = vector[: self.dimensions]
        return kept / max(float(np.linalg.norm(kept)), 1e-12) if self.normalize else kept


class TeiTokenize(TeiRequest):
    """A request for the tokens of one or more texts, however long they are for the model."""

    inputs: str | list[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def items(self, version: Version, limits: Limits) -> Items:
        texts = _texts(self.inputs, limits)
        if sum(map(len, texts)) > MAX_TOKENIZED_CHARACTERS:
            raise TooLarge(f"more than {MAX_TOKENIZED_CHARACTERS} characters in all", "inputs")
        return _questions(version, texts, self._options(), limits)

    def reply(self, version: Version, results: Items) -> list[list[dict[str, Any]]]:
        return [_tokens(row) for row in text_results(results, self._options(), "inputs")]

    def _options(self) -> list[Option]:
        question = "tokens" if self.add_special_tokens else "plain_tokens"
        return [
            Option.extra("", extras.QUESTION, question),
            Option.extra("prompt_name", extras.PROMPT_NAME, self.prompt_name),
        ]


def read(body: bytes, kind: type[TeiRequest] | None) -> TeiRequest:
    """Decode a body as `kind`. With None, its fields say whether it is to rerank or to embed."""
    fields = strict_json.decode(body, _FIELDS)
    if _TOKEN_IDS.match(memoryview(fields.get("inputs", b""))):
        raise BadRequest("expected text, got token ids, which are not supported", "inputs")
    kind = kind or (TeiRerank if "texts" in fields else TeiEmbed)
    return strict_json.decode(body, msgspec.json.Decoder(kind))


def info_items(version: Version, limits: Limits) -> Items:
    """Return the item that asks a version's translator what `info` needs."""
    return _questions(version, [""], [Option.extra("", extras.QUESTION, "info")], limits)


def info(name: str, version: Version, results: Items, limits: Limits) -> dict[str, Any]:
    """Return the description of a version that was called by `name`."""
    (row,) = text_results(results, [], "inputs")
    tokens = int(row[extras.TOKEN_LIMIT.name])
    kind: dict[str, Any] = {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}}
    if extras.POOLING.name in row:
        pooling = row[extras.POOLING.name].item()
        kind = {"embedding": {"pooling": "last_token" if pooling == "last" else pooling}}
    return {
        "model_id": name,
        "model_sha": None,
        "served_model_name": str(version),
        "model_type": kind,
        "max_input_length": tokens,
        "max_batch_tokens": tokens * version.max_items,
        "max_batch_requests": version.max_items,
        "max_client_batch_size": min(limits.max_items, version.config.batching.max_queued_items),
        "auto_truncate": default_truncation(version) != "error",
        "version": installed_version("batchline"),
    }


def _embeds(version: Version) -> bool:
    signature = version.signature
    return takes(signature, "text") and any(spec.name == "embedding" for spec in signature.outputs)


def _texts(inputs: str | list[str], limits: Limits) -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    if not texts or not all(texts):
        raise EmptyInput("cannot be empty", f"inputs[{texts.index('')}]" if texts else "inputs")
    limits.check_items(len(texts))
    return texts


def _questions(version: Version, texts: list[str], options: list[Option], limits: Limits) -> Items:
    rest = {"query": ""} if reranks(version.signature) else {}
    if not (rest or _embeds(version)):
        raise BadRequest(f"{version} neither embeds nor reranks text")
    return text_items(version, [rest | {"text": t} for t in texts], options, "inputs", limits)


def _tokens(row: Tensors) -> list[dict[str, Any]]:
    text = row[extras.READ_TEXT.name].item().encode()
    added = iter(row[extras.ADDED_TOKENS.name])
    return [
        {"id": id, "text": next(added), "special": True, "start": None, "stop": None}
        if start < 0
        else {
            "id": id,
            "text": text[start:stop].decode(),
            "special": False,
            "start": start,
            "stop": stop,
        }
        for id, start, stop in row[extras.TOKENS.name].tolist()
    ]
