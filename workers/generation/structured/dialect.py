"""Describes how each family of chat models writes its tool calls and its reasoning."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]

# Renders messages and tools with a model's chat template.
Render = Callable[[list[Json], list[Json] | None], str]


@dataclass(frozen=True)
class CallFormat:
    """The text around the JSON arguments of a reply's calls.

    `opener` is a marker. The other fields are regular expressions, in which a space stands for
    optional whitespace, «x» for the marker x, and NAME for a tool's name.
    """

    opener: str
    # Once this has been written, the reply is a call.
    head: str
    before_arguments: str
    after_arguments: str
    # None if a reply has one call at most.
    between: str | None
    first: str = " "
    last: str = ""
    # Whether a call may also start without the opener, at the start of the answer.
    bare: bool = False


_NAMED = r'\{ "name": "NAME", "arguments'
_ID = "[a-zA-Z0-9]{9}"

_HERMES = CallFormat(
    "<tool_call>", _NAMED, '": ', r" \}", " «</tool_call>» «<tool_call>» ", last=" «</tool_call>»"
)
# A model that never learned calls did not learn to stop making them either.
_ONE_CALL = replace(_HERMES, between=None)
_MISTRAL_LIST = CallFormat(
    "[TOOL_CALLS]", _NAMED, '": ', rf'(, "id": "{_ID}")? \}}', " , ", r" \[ ", r" \]"
)
_MISTRAL = CallFormat("[TOOL_CALLS]", "NAME«[ARGS]»", " ", "", "«[TOOL_CALLS]»", "")
_LLAMA = CallFormat(
    "<|python_tag|>",
    r'\{ ("type": "function", )?"name": "NAME", "parameters',
    '": ',
    r" \}",
    None,
    bare=True,
)
_FORMATS = (
    _HERMES,
    _MISTRAL_LIST,
    _MISTRAL,
    replace(_MISTRAL, head=f"NAME«[CALL_ID]»{_ID}«[ARGS]»"),
    _LLAMA,
)
# The markers around reasoning.
_THOUGHTS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>", "<channel|>"),
)

MARKER = re.compile("«(.*?)»")
SPACE = r"[ \n]{0,4}"
_MARKERS = sorted(
    {marker for pair in _THOUGHTS for marker in pair}
    | {calls.opener for calls in _FORMATS}
    | {marker for calls in _FORMATS for marker in MARKER.findall(repr(calls))}
)


@dataclass(frozen=True)
class ChatDialect:
    """How one model writes calls and reasoning. The default suits a model that knows neither."""

    calls: CallFormat = _ONE_CALL
    # Whether its chat template renders tools, calls and results. If not, it is told in words.
    native: bool = False
    # Whether it also renders earlier calls and results when no tools are offered.
    renders_history: bool = False
    thought: tuple[str, str] | None = None
    # The markers that are control tokens. The others are written as ordinary text.
    tokens: Mapping[str, int] = field(default_factory=dict)

    def spelled(self, marker: str) -> bool:
        """Return whether ordinary text that spells the marker counts as the marker."""
        # A model that is told of tools in words reads their markers as text, and may copy that.
        taught = not self.native and marker in ("<tool_call>", "</tool_call>")
        return taught or marker not in self.tokens

    def forms(self, marker: str) -> list[str]:
        """Return the ways in which a marker can appear in the text that `ReplyReader` is given."""
        token = [sign(marker)] if marker in self.tokens else []
        return [*token, marker] if self.spelled(marker) else token

    def pattern(self, form: str, names: Sequence[str]) -> re.Pattern[str]:
        """Compile a field of `CallFormat` for `ReplyReader`. Its group `name` names the tool."""
        form = MARKER.sub(
            lambda found: f"(?:{'|'.join(map(re.escape, self.forms(found[1])))})",
            form.replace(" ", SPACE),
        )
        return re.compile(form.replace("NAME", f"(?P<name>{'|'.join(map(re.escape, names))})"))


def sign(marker: str) -> str:
    """Return the character that stands for a marker's token: a surrogate, which no text holds."""
    return chr(0xD800 + _MARKERS.index(marker))


def recognise(template: str, render: Render, added_tokens: Mapping[str, int]) -> ChatDialect:
    """Return a model's dialect, from its template's source and what that makes of a sample call."""
    tokens = {marker: added_tokens[marker] for marker in _MARKERS if marker in added_tokens}
    thought = next(
        (pair for pair in _THOUGHTS if any(m in tokens or m in template for m in pair)), None
    )
    text, history = _sample(render, offer=True), _sample(render, offer=False)
    for calls in _FORMATS:
        opener = "" if calls.bare else f"«{calls.opener}»{calls.first}"
        call = opener + calls.head + calls.before_arguments + r'\{ "city": "Oslo" \}'
        written = ChatDialect().pattern(call, ["look_up"])
        if written.search(text):
            return ChatDialect(calls, True, bool(written.search(history)), thought, tokens)
    calls = _HERMES if _HERMES.opener in tokens else _ONE_CALL
    return ChatDialect(calls, thought=thought, tokens=tokens)


def _sample(render: Render, offer: bool) -> str:
    """Render a tool, a call and its result. Return "" if the template fails or leaves one out."""
    city = {"type": "string", "description": "A city"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    tool = {"name": "look_up", "description": "Finds the weather", "parameters": parameters}
    function = {"name": "look_up", "arguments": {"city": "Oslo"}}
    call = {"id": "call00000", "type": "function", "function": function}
    messages: list[Json] = [
        {"role": "user", "content": "Is it wet?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Light drizzle", "tool_call_id": call["id"], "name": "look_up"},
    ]
    try:
        text = render(messages, [{"type": "function", "function": tool}] if offer else None)
    except Exception:
        return ""
    return text if "Light drizzle" in text and ("Finds the weather" in text or not offer) else ""
