"""Reads OpenAI's requests into items.

An option that would change the answer is either honoured or refused, never ignored.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw

from batchline.codecs import strict_json
from batchline.codecs.generation import prompt_items
from batchline.core.data import chat, json_text
from batchline.core.data.checks import check_rows
from batchline.core.data.generation import takes
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import Misfit
from batchline.core.errors import BadRequest, InvalidInput, TooLarge
from batchline.core.versions import Version

# Options that are not supported, with the values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "background": [False],
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
}
# Options that change no answer, whatever their value.
_IGNORED = {
    "metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "safety_identifier", "service_tier", "store",
}  # fmt: skip
_TOKEN_IDS = re.compile(rb"\[\s*(\[\s*)?[0-9]")
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


class UnsupportedOption(BadRequest):
    """A request has an option that cannot be honoured. Its path is as the caller spelled it."""


class OpenAIRequest(msgspec.Struct):
    """The fields that every OpenAI request has."""

    model: str
    user: str | None = None


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    # It asks only for padding between the chunks.
    include_obfuscation: bool | None = None


class Generate(OpenAIRequest, kw_only=True):
    """The options that every route which generates text takes."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=256)] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: dict[str, Any] | None = None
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
        """Return the parameters. One that asks for nothing is None, as a version may lack it."""
        plain = self.response_format == {"type": "text"}
        return {
            "max_new_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop,
            "ignore_eos": self.ignore_eos,
            "presence_penalty": self.presence_penalty or None,
            "frequency_penalty": self.frequency_penalty or None,
            "logit_bias": self.logit_bias or None,
            "response_format": None if plain else self.response_format,
        }

    def items(self, version: Version, limits: Limits) -> Items:
        """Return an item for each choice: `n` for the first prompt, then `n` for the next."""
        try:
            rows, n = self.rows(), self.n or 1
            given = {name: value for name, value in self.parameters().items() if value is not None}
            size = n * len(json_text.to_text([rows, given]).encode()) if n > 1 else 0
        except InvalidInput as error:
            raise BadRequest(error.message, error.path) from None
        except Misfit as error:
            raise BadRequest(str(error)) from None
        limits.check_items(len(rows) * n)
        if size > limits.max_body_bytes:
            raise TooLarge(f"{n} copies of the prompts are over {limits.max_body_bytes} bytes", "n")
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


class _ToolName(msgspec.Struct):
    name: str


class _NamedTool(msgspec.Struct):
    type: Literal["function"]
    function: _ToolName


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class Converse(Generate, kw_only=True):
    """A request with messages and tools. The `chat_` methods give them as a chat completion's."""

    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def chat_messages(self) -> list[chat.Message]:
        raise NotImplementedError

    def chat_tools(self) -> list[dict[str, Any]]:
        return self.tools or []

    def chat_tool_choice(self) -> str | dict[str, Any] | None:
        return self.tool_choice

    def rows(self) -> list[dict[str, object]]:
        messages = self.chat_messages()
        if all(len(each) == 2 and isinstance(each["content"], str) for each in messages):
            return [{"messages": [[each["role"], each["content"]] for each in messages]}]
        return [{"conversation": messages}]

    def parameters(self) -> dict[str, Any]:
        tools, choice = chat.read_tools(self.chat_tools(), "tools"), self.chat_tool_choice()
        parallel = self.parallel_tool_calls
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            place = "tool_choice.allowed_tools"
            allowed = chat.convert(choice.get("allowed_tools"), _AllowedTools, place)
            tools, choice = _only(tools, allowed.tools), allowed.mode
        elif isinstance(choice, dict):
            named = chat.convert(choice, _NamedTool, "tool_choice")
            choice = named.function.name
            if choice in chat.TOOL_MODES:
                tools, choice, parallel = _only(tools, [named]), "required", False
        if not tools and choice in (None, "auto", "none"):
            return super().parameters()
        own = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        return super().parameters() | own


class Chat(Converse, kw_only=True):
    """A request for the next message of a conversation."""

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=chat.MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None

    def chat_messages(self) -> list[chat.Message]:
        return chat.read_messages(self.messages, "messages")

    def parameters(self) -> dict[str, Any]:
        own = {
            "logprobs": self.logprobs or None,
            "top_logprobs": self.top_logprobs or None,
            "reasoning_effort": self.reasoning_effort,
        }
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


def read(body: bytes, kind: type[T]) -> T:
    """Decode a body as `kind`. An unknown option is refused, unless it changes no answer."""
    for name, raw in strict_json.decode(body, _FIELDS).items():
        if name in ("input", "prompt") and _TOKEN_IDS.match(memoryview(raw)):
            raise BadRequest(
                "expected text, got token ids, which are another tokenizer's; with LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False",
                name,
            )
        if name not in kind.__struct_fields__ and name not in _IGNORED:
            value = strict_json.decode(raw, msgspec.json.Decoder()) if len(raw) < 100 else raw
            if value is not None and value not in _NEUTRAL.get(name, []):
                raise UnsupportedOption("this option is not supported", name[:256])
    return strict_json.decode(body, msgspec.json.Decoder(kind))


def _only(tools: list[dict[str, Any]], chosen: Sequence[_NamedTool]) -> list[dict[str, Any]]:
    names = {each.function.name for each in chosen}
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise BadRequest(f"no tool is named {min(unknown)[:128]!r}", "tool_choice")
    return [tool for tool in tools if tool["function"]["name"] in names]


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
