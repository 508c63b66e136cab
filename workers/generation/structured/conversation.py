"""Turns OpenAI's messages and tools into those that a model's chat template takes."""

import json
from collections.abc import Sequence
from typing import Any

from batchline.core.data import json_text
from batchline.core.data.tensors import Misfit
from workers.generation.generator import Sampling
from workers.generation.structured.dialect import ChatDialect, Json

_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write this and then wait for its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""
_CALL = "You called the tool {} with {}."
_RESULT = "{} returned this: {}"


def functions(sampling: Sampling) -> list[Json]:
    """Return the functions that the model is told of, each with a description and parameters."""
    if sampling.tool_choice == "none":
        return []
    return [
        {
            "name": function["name"],
            "description": function.get("description") or "",
            "parameters": function.get("parameters") or {"type": "object", "properties": {}},
        }
        for function in (tool["function"] for tool in sampling.tools)
    ]


def for_template(
    messages: Sequence[Json], sampling: Sampling, dialect: ChatDialect
) -> tuple[list[Json], Json]:
    """Return the messages to render, and the template's other variables.

    If the template knows no tools, the messages tell of them and of earlier calls in words.
    """
    offered = functions(sampling)
    plain = _normalized(messages)
    variables: Json = {}
    if effort := sampling.reasoning_effort:
        variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
    if not (dialect.native and (offered or dialect.renders_history)):
        return _in_words(plain, offered), variables
    if dialect.calls.between is None:
        plain = [single for message in plain for single in _one_call_each(message)]
    if offered:
        variables["tools"] = [{"type": "function", "function": function} for function in offered]
    return plain, variables


def _normalized(messages: Sequence[Json]) -> list[Json]:
    """Decode each call's arguments, and number the calls.

    Mistral's templates take only ids of nine letters and digits.
    """
    calls: dict[str, Json] = {}
    normalized, count = [], 0
    for given in messages:
        message: Json = given | {"tool_calls": []}
        for call in given.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            function = {"name": name, "arguments": _decoded(arguments)}
            calls[call["id"]] = {"id": f"call{count:05}", "type": "function", "function": function}
            message["tool_calls"].append(calls[call["id"]])
            count += 1
        if not message["tool_calls"]:
            del message["tool_calls"]
        if call := calls.get(given.get("tool_call_id", "")):
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        normalized.append(message)
    return normalized


def _decoded(arguments: str) -> Any:
    """Return a call's arguments as an object, even if `max_tokens` cut them off."""
    try:
        decoded = json_text.from_text(arguments or "{}", len(arguments) + 2)
    except Misfit:
        decoded = None
    return decoded if isinstance(decoded, dict) else {"arguments": arguments}


def _one_call_each(message: Json) -> list[Json]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _in_words(messages: list[Json], offered: list[Json]) -> list[Json]:
    """Tell of the tools in the first message, and of calls and results in the user's turns.

    A small model that is shown a call in a turn of its own only repeats it.
    """
    told: list[Json] = []
    after_note = False
    for message in messages:
        made = [call["function"] for call in message.pop("tool_calls", ())]
        notes = [_CALL.format(each["name"], _json(each["arguments"])) for each in made]
        if "tool_call_id" in message:
            notes = [_RESULT.format(message.get("name", "The tool"), message["content"])]
        elif after_note and message["role"] == "user":
            notes = [message["content"]]
        elif message["content"] or not notes:
            told.append(message)
        # Many templates demand that the roles alternate.
        if notes and told and told[-1]["role"] == "user":
            told[-1]["content"] += "\n\n" + "\n".join(notes)
        elif notes:
            told.append({"role": "user", "content": "\n".join(notes)})
        after_note = bool(notes)
    if offered:
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, offered)))
        told[0]["content"] = f"{instructions}\n\n{told[0]['content']}"
    return told


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
