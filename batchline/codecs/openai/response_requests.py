"""Reads a request of OpenAI's Responses API as the chat that it stands for. Nothing is stored."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from batchline.codecs.openai.requests import Converse, UnsupportedOption
from batchline.core.data import chat, json_text
from batchline.core.data.tensors import Misfit
from batchline.core.errors import BadRequest

_STATELESS = "this server stores no responses; send the whole conversation as input"
_TEXT_PARTS = ("input_text", "output_text", "text")


class _TextOptions(msgspec.Struct, forbid_unknown_fields=True):
    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(msgspec.Struct, forbid_unknown_fields=True):
    effort: str | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None
    # These two change no answer.
    summary: str | None = None
    generate_summary: str | None = None


class _InputPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


_Content = str | Annotated[list[_InputPart], Meta(max_length=chat.MAX_PARTS)]


class _InputMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _InputCall(msgspec.Struct):
    call_id: str
    name: str
    arguments: str


class _InputCallOutput(msgspec.Struct):
    call_id: str
    output: _Content


class _InputReasoning(msgspec.Struct):
    content: list[_InputPart] | None = None


class Respond(Converse, kw_only=True):
    """A request for a response, with the whole conversation in `input`."""

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=chat.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None
    # With either value, an input that does not fit is refused.
    truncation: Literal["auto", "disabled"] | None = None
    n: Literal[1] | None = None
    previous_response_id: Any = None
    conversation: Any = None

    def chat_messages(self) -> list[chat.Message]:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise UnsupportedOption(_STATELESS, name)
        given = self.input
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*first, *_turns(items)]

    def chat_tools(self) -> list[dict[str, Any]]:
        for at, tool in enumerate(self.tools or ()):
            if tool.get("type") != "function":
                raise BadRequest("only the type function is supported", f"tools[{at}].type")
        # `output_schema` describes what the caller's own function returns.
        return [_nested(tool | {"output_schema": None}) for tool in self.tools or ()]

    def chat_tool_choice(self) -> str | dict[str, Any] | None:
        choice = self.tool_choice
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") == "allowed_tools":
            tools = chat.convert(choice.get("tools"), list[dict[str, Any]], "tool_choice.tools")
            choice = choice | {"tools": [_nested(tool) for tool in tools]}
        return _nested(choice)

    def parameters(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in (self.include or ()):
            raise BadRequest("log-probabilities come only with chat completions", "include")
        # The response repeats these.
        for name in ("metadata", "tools", "tool_choice"):
            try:
                json_text.check_depth(getattr(self, name))
            except Misfit as error:
                raise BadRequest(str(error), name) from None
        form = self.text and self.text.format
        if form and form.get("type") == "json_schema":
            form = _nested(form)
        own = {
            "max_new_tokens": self.max_output_tokens,
            "response_format": None if form == {"type": "text"} else form,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        return super().parameters() | {name: v for name, v in own.items() if v is not None}


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Return an object as chat completions spell it: its fields under the name of its type."""
    kind = str(flat.get("type"))
    return {"type": kind, kind: {k: v for k, v in flat.items() if k != "type" and v is not None}}


def _turns(items: list[dict[str, Any]]) -> Iterator[chat.Message]:
    """Yield the items as messages. An assistant's reasoning, text and calls in a row make one."""
    said: list[chat.Message] = []
    reasoning: list[str] = []
    for at, item in enumerate(items):
        place = f"input[{at}]"
        if item.get("type") == "reasoning":
            parts = chat.convert(item, _InputReasoning, place).content
            reasoning += [part.text or "" for part in parts or ()]
            continue
        message = chat.read_message(_as_message(item, place), place)
        if message["role"] == "assistant" and isinstance(message["content"], str):
            said.append(message)
        else:
            yield from _joined(said, "".join(reasoning))
            said, reasoning = [], []
            yield message
    yield from _joined(said, "".join(reasoning))


def _joined(said: list[chat.Message], reasoning: str) -> list[chat.Message]:
    calls = [call for message in said for call in message.get("tool_calls", ())]
    if not calls:
        return said
    text = "".join(message["content"] for message in said)
    thought = {"reasoning_content": reasoning} if reasoning else {}
    return [{"role": "assistant", "content": text, "tool_calls": calls, **thought}]


def _as_message(item: dict[str, Any], place: str) -> dict[str, Any]:
    kind = item.get("type") or "message"
    if kind == "message":
        message = chat.convert(item, _InputMessage, place)
        return {"role": message.role, "content": _content(message.content, f"{place}.content")}
    if kind == "function_call":
        call = chat.convert(item, _InputCall, place)
        function = {"name": call.name, "arguments": call.arguments}
        return {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]}
    if kind == "function_call_output":
        result = chat.convert(item, _InputCallOutput, place)
        content = _content(result.output, f"{place}.output")
        return {"role": "tool", "tool_call_id": result.call_id, "content": content}
    problem = _STATELESS if kind == "item_reference" else f"{kind!s:.80} is not supported"
    raise BadRequest(problem, f"{place}.type")


def _content(content: str | list[_InputPart], place: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for at, part in enumerate(content):
        if part.type in _TEXT_PARTS or part.type == "refusal":
            parts.append({"type": "text", "text": part.refusal or part.text})
        elif part.type == "input_image" and part.image_url:
            image = {"url": part.image_url, "detail": part.detail}
            parts.append({"type": "image_url", "image_url": image})
        else:
            raise BadRequest("expected a text, or an image with an image_url", f"{place}[{at}]")
    return parts
