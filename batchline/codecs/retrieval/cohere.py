"""Reads a rerank request in Cohere's form, which vLLM and Jina share, and writes its reply."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from batchline.codecs.retrieval.texts import (
    Option,
    default_truncation,
    pair_items,
    ranks,
    text_results,
)
from batchline.codecs.tensors.json_tensors import repeated
from batchline.core.data import json_text
from batchline.core.data import text_extras as extras
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import Misfit
from batchline.core.errors import BadRequest
from batchline.core.versions import Version

_MAX_FIELDS = 32


class Rerank(msgspec.Struct, forbid_unknown_fields=True):
    """A request to order documents by how well they answer a query."""

    model: str
    query: str
    documents: list[str | dict[str, Any]]
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], Meta(max_length=_MAX_FIELDS)] | None = None
    max_chunks_per_doc: int | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    priority: int | None = None
    # These are vLLM's. -1 is the model's own limit.
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    user: str | None = None
    # It is the translator's parameter, as for OpenAI's embeddings.
    truncation: Literal["error", "end", "start"] | None = None

    def items(self, version: Version, limits: Limits) -> Items:
        if self.max_chunks_per_doc not in (None, 1):
            problem = "only 1 is supported: a long document is cut, and not split"
            raise BadRequest(problem, "max_chunks_per_doc")
        if self.priority:
            raise BadRequest("only 0 is supported", "priority")
        limits.check_items(len(self.documents))
        try:
            json_text.check_depth(self.documents)
        except Misfit as error:
            raise BadRequest(str(error), "documents") from None
        texts = [self._text(index) for index in range(len(self.documents))]
        return pair_items(version, self.query, texts, self._options(version), "documents", limits)

    def reply(self, id: str, version: Version, results: Items) -> dict[str, Any]:
        """Return a reply that holds the keys of both Cohere's and vLLM's."""
        rows = text_results(results, self._options(version), "documents")
        entries = []
        for index, score in ranks(rows)[: self.top_n or None]:
            entry: dict[str, Any] = {"index": index, "relevance_score": score}
            if self.return_documents is not False:
                document = self.documents[index]
                is_text = isinstance(document, str)
                entry["document"] = {"text": document} if is_text else repeated(document)
            entries.append(entry)
        tokens = sum(int(row.get(extras.TOKENS_READ.name, 0)) for row in rows)
        meta: dict[str, Any] = {"tokens": {"input_tokens": tokens}}
        if cut := [index for index, row in enumerate(rows) if row.get(extras.WAS_CUT.name)]:
            meta["warnings"] = [f"these documents were cut to fit with the query: {cut}"]
        return {
            "id": id,
            "model": str(version),
            "results": entries,
            "meta": meta,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _options(self, version: Version) -> list[Option]:
        # Cohere's callers expect a long document to be cut.
        side = self.truncation or ("end" if default_truncation(version) == "error" else None)
        limit = None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        return [
            Option("truncation", "truncation", side),
            Option.extra("max_tokens_per_doc", extras.MAX_TEXT_TOKENS, self.max_tokens_per_doc),
            Option.extra("truncate_prompt_tokens", extras.MAX_TOKENS, limit),
        ]

    def _text(self, index: int) -> str:
        """Return a document's text: for an object, its `rank_fields`, one to a line."""
        document = self.documents[index]
        fields = {"text": document} if isinstance(document, str) else document
        names = dict.fromkeys(self.rank_fields or ["text"])
        for name in names:
            if not isinstance(fields.get(name), str):
                raise BadRequest(f"expected a text in {name[:80]!r}", f"documents[{index}]")
        return "\n".join(fields[name] for name in names)
