"""Reads OpenAI's requests into items.

An option that would change the answer is either honoured or refused, never ignored.
"""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw

from batchline.codecs import strict_json
from batchline.codecs.generation import prompt_items
from batchline.codecs.tensors import json_tensors
from batchline.core.data.checks import check_rows
from batchline.core.data.generation import takes
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.errors import BadRequest, TooLarge
from batchline.core.versions import Version

# Options that are not supported, with the values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "annotations": [[]],
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
# Options that change no answer, whatever their value.
_IGNORED = {
    "metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_retention",
    "safety_identifier", "service_tier", "store",
}  # fmt: skip
# A reply's message may be sent back as it came.
_IGNORED_IN_MESSAGES = {"reasoning", "reasoning_content"}
_TOKEN_IDS = re.compile(rb"\[\s*(\[\s*)?[0-9]")
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


class OpenAIRequest(msgspec.Struct):
    """The fields that every OpenAI request has."""

    model: str
    user: str | None = None


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    # It asks only for padding between the chunks.
    include_obfuscation: bool | None = None


class Generate(OpenAIRequest, kw_only=True):
    """The options that completions and chat completions share."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=256)] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    # Not OpenAI's own. They are named as in vLLM.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None

    def rows(self) -> list[dict[str, object]]:
        raise NotImplementedError

    def parameters(self) -> dict[str, Any]:
        return {
            "max_new_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "ignore_eos": self.ignore_eos,
        }

    def items(self, version: Version, limits: Limits) -> Items:
        """Return an item for each choice: `n` for the first prompt, then `n` for the next."""
        rows, n = self.rows(), self.n or 1
        limits.check_items(len(rows) * n)
        if n > 1 and n * len(json_tensors.encode(rows)) > limits.max_body_bytes:
            raise TooLarge(f"{n} copies of the prompts are over {limits.max_body_bytes} bytes", "n")
        given = {name: value for name, value in self.parameters().items() if value is not None}
        # OpenAI's routes sample by default, at the version's own temperature if it has one.
        defaults = {spec.name: spec.default for spec in version.signature.parameters}
        given.setdefault("temperature", defaults.get("temperature") or 1.0)
        each = [given if self.seed is None else given | {"seed": self.seed + i} for i in range(n)]
        return prompt_items(version, [row for row in rows for _ in each], each * len(rows), limits)


class Completion(Generate, kw_only=True):
    """A request to continue one or more prompts."""

    prompt: str | list[str]
    logprobs: int | None = None

    def rows(self) -> list[dict[str, object]]:
        return [{"prompt": text} for text in _listed(self.prompt)]

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | {
            "max_new_tokens": 16 if self.max_tokens is None else self.max_tokens,
            "logprobs": self.logprobs is not None or None,
            "top_logprobs": self.logprobs,
        }


class _ContentPart(msgspec.Struct):
    type: str
    text: str = ""


class _ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_ContentPart]


class Chat(Generate, kw_only=True):
    """A request for the next message of a conversation."""

    messages: Annotated[list[Raw], Meta(min_length=1, max_length=10_000)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def rows(self) -> list[dict[str, object]]:
        return [{"messages": [_read_message(raw, at) for at, raw in enumerate(self.messages)]}]

    def parameters(self) -> dict[str, Any]:
        own = {"logprobs": self.logprobs or None, "top_logprobs": self.top_logprobs or None}
        if self.max_completion_tokens is not None:
            own["max_new_tokens"] = self.max_completion_tokens
        return super().parameters() | own


class Embed(OpenAIRequest, kw_only=True):
    """A request for the embeddings of one or more texts."""

    input: str | list[str]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    # Not OpenAI's own. It is the translator's parameter.
    truncation: str | None = None

    def items(self, version: Version, limits: Limits) -> Items:
        signature, texts = version.reporting_signature, _listed(self.input)
        if not (takes(signature, "text") and "embedding" in [s.name for s in signature.outputs]):
            raise BadRequest(f"{version} does not turn a text into an embedding", "model")
        limits.check_items(len(texts))
        given: dict[str, Any] = {
            name: True for name in ("usage", "report_truncation") if takes(signature, name)
        }
        if self.truncation is not None:
            given["truncation"] = self.truncation
        items = check_rows(signature, [{"text": text} for text in texts], [given] * len(texts))
        if first := items.first_error():
            raise first[1]
        return items


T = TypeVar("T", bound=msgspec.Struct)


def read(body: bytes | Raw, kind: type[T]) -> T:
    """Decode a body as `kind`. An unknown option is refused, unless it changes no answer."""
    ignored = _IGNORED_IN_MESSAGES if kind is _ChatMessage else _IGNORED
    for name, raw in strict_json.decode(body, _FIELDS).items():
        if name in ("input", "prompt") and _TOKEN_IDS.match(memoryview(raw)):
            raise BadRequest(
                "expected text, got token ids, which are another tokenizer's; with LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False",
                name,
            )
        if name not in kind.__struct_fields__ and name not in ignored:
            value = strict_json.decode(raw, msgspec.json.Decoder()) if len(raw) < 100 else raw
            if value is not None and value not in _NEUTRAL.get(name, []):
                raise BadRequest("this option is not supported", name[:256])
    return strict_json.decode(body, msgspec.json.Decoder(kind))


def _read_message(raw: Raw, at: int) -> list[str]:
    try:
        message = read(raw, _ChatMessage)
        parts = message.content
        if not isinstance(parts, str):
            if other := next((part.type for part in parts if part.type != "text"), None):
                raise BadRequest(f"{other[:80]} is not supported, only text", "content")
            parts = "\n".join(part.text for part in parts)
    except BadRequest as error:
        raise BadRequest(error.message, f"messages[{at}].{error.path or ''}".rstrip(".")) from None
    return ["system" if message.role == "developer" else message.role, parts]


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
