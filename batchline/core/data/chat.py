"""Checks conversations, tools and response formats, which have the forms of OpenAI's chat."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from batchline.core.config.options import explain
from batchline.core.errors import InvalidInput

MAX_MESSAGES, MAX_TOOLS, MAX_PARTS = 10_000, 256, 1024
# The values of `tool_choice` that name no function.
TOOL_MODES = ("auto", "none", "required")

# Has a `role` and a `content`, which is a text unless it holds an image. An assistant's may have
# `tool_calls` and then `reasoning_content`, and a tool's has `tool_call_id`. Any may have a `name`.
Message: TypeAlias = dict[str, Any]

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_Short = Annotated[str, Meta(max_length=1024)]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Image(_Strict):
    url: str
    detail: Annotated[str, Meta(max_length=32)] | None = None


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Image | None = None


class _Called(msgspec.Struct):
    name: _Short
    arguments: str = ""


class _Call(msgspec.Struct, kw_only=True):
    id: _Short
    type: Literal["function"] = "function"
    function: _Called


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Meta(max_length=MAX_PARTS)] | None = None
    name: _Short | None = None
    tool_calls: Annotated[list[_Call], Meta(max_length=MAX_PARTS)] | None = None
    tool_call_id: _Short | None = None
    # A reply's message may be sent back as it came.
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    annotations: Any = None
    parsed: Any = None


class _Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _NamedSchema(_Strict, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any]
    strict: bool | None = None


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


def convert(value: object, kind: Any, place: str) -> Any:
    """Convert decoded JSON to `kind`. Raise InvalidInput, naming the place, if it does not fit."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message, within = explain(error)
        raise InvalidInput(message, place + within) from None


def read_messages(messages: object, place: str) -> list[Message]:
    """Check a conversation, and return its messages in one spelling."""
    listed = convert(
        messages, Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)], place
    )
    return [read_message(each, f"{place}[{at}]") for at, each in enumerate(listed)]


def read_message(given: dict[str, Any], place: str) -> Message:
    """Check one message. A field that would be lost is refused, unless it is empty."""
    for name, value in given.items():
        if value and name not in _Message.__struct_fields__:
            raise InvalidInput("this field is not supported", f"{place}.{name[:256]}")
    read: _Message = convert(given, _Message, place)
    if read.content is None and read.role != "assistant":
        raise InvalidInput("expected a text or a list of parts", f"{place}.content")
    if read.tool_calls and read.role != "assistant":
        raise InvalidInput("only an assistant's message has them", f"{place}.tool_calls")
    if (read.role == "tool") != (read.tool_call_id is not None):
        raise InvalidInput("a tool's message has one, and no other", f"{place}.tool_call_id")
    message: Message = {
        "role": "system" if read.role == "developer" else read.role,
        "content": _content(read.content or read.refusal or "", f"{place}.content"),
    }
    if read.name:
        message["name"] = read.name
    if read.role == "tool":
        message["tool_call_id"] = read.tool_call_id
    if read.tool_calls:
        message["tool_calls"] = msgspec.to_builtins(read.tool_calls)
        # Models go on from the reasoning that led to a call. Any other is not shown to them again.
        if reasoning := read.reasoning_content or read.reasoning:
            message["reasoning_content"] = reasoning
    return message


def image_urls(messages: Sequence[Message]) -> list[str]:
    """Return the URL of each image in checked messages."""
    parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def read_tools(tools: object, place: str) -> list[dict[str, Any]]:
    """Check a list of functions, and return them without their null fields."""
    read = convert(tools, Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)], place)
    counts = Counter(tool.function.name for tool in read)
    for at, tool in enumerate(read):
        name, own = tool.function.name, f"{place}[{at}].function.name"
        if not _NAME.fullmatch(name):
            raise InvalidInput("expected 1 to 128 letters, digits, or any of _-.:", own)
        if counts[name] > 1:
            raise InvalidInput(f"{counts[name]} tools are named {name}", own)
    return list(msgspec.to_builtins(read))


def read_format(response_format: object, place: str) -> dict[str, Any] | None:
    """Check a response format. Return None for plain text."""
    read: _Format = convert(response_format, _Format, place)
    if (read.type == "json_schema") != (read.json_schema is not None):
        raise InvalidInput("the type json_schema has one, and no other", f"{place}.json_schema")
    return None if read.type == "text" else dict(msgspec.to_builtins(read))


def _content(content: str | list[_Part], place: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for part in content:
        text = part.refusal if part.type == "refusal" else part.text
        if part.type in ("text", "refusal") and text is not None:
            parts.append({"type": "text", "text": text})
        elif part.type == "image_url" and part.image_url:
            parts.append({"type": "image_url", "image_url": msgspec.to_builtins(part.image_url)})
        elif part.type in ("text", "refusal", "image_url"):
            raise InvalidInput(f"a part of the type {part.type} needs that field too", place)
        else:
            raise InvalidInput(f"{part.type[:80]} is not supported, only text and image_url", place)
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts
