"""Defines the inputs, outputs and parameters of every version that generates text."""

from collections.abc import Collection, Iterable
from typing import Literal

import msgspec

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec
from batchline.core.data.tensors import Tensors
from batchline.core.data.transcription import Window

FinishReason = Literal["length", "eos_token", "stop_sequence", "tool_calls"]

# A protocol handler adds this parameter to checked items, to name their pieces' stream.
STREAM_PARAMETER = "_stream"

_OUTPUTS = (
    TensorSpec("text", "STRING", ()),
    TensorSpec("finish_reason", "STRING", ()),
    TensorSpec("prompt_tokens", "INT32", ()),
    TensorSpec("generated_tokens", "INT32", ()),
)
_TOKEN_OUTPUTS = (
    TensorSpec("token_ids", "INT32", (-1,), optional=True),
    TensorSpec("tokens", "STRING", (-1,), optional=True),
    TensorSpec("logprobs", "FP32", (-1,), optional=True),
    TensorSpec("top_tokens", "STRING", (-1, -1), optional=True),
    TensorSpec("top_logprobs", "FP32", (-1, -1), optional=True),
)
# Each is left out where it would be empty or 0.
_FURTHER_OUTPUTS = (
    TensorSpec("reasoning", "STRING", (), optional=True),
    # A row for each call: its id, the function's name, and the arguments as JSON.
    TensorSpec("tool_calls", "STRING", (-1, 3), optional=True),
    TensorSpec("cached_tokens", "INT32", (), optional=True),
    TensorSpec("reasoning_tokens", "INT32", (), optional=True),
)
_CHAT_INPUTS = (
    TensorSpec("messages", "STRING", (-1, 2), optional=True),
    TensorSpec("conversation", "STRING", (), optional=True, json=True),
)
_PARAMETERS = (
    ParameterSpec("max_new_tokens", "integer", 512, 1, description="The most tokens to generate"),
    ParameterSpec("temperature", "number", 0.0, 0, 100, description="0 takes the likeliest token"),
    ParameterSpec("top_k", "integer", 0, 0, description="Sample among this many; 0 for all"),
    ParameterSpec("top_p", "number", 1.0, 0, 1, description="Sample within this much probability"),
    ParameterSpec("min_p", "number", 0.0, 0, 1, description="Least share of the top probability"),
    ParameterSpec("repetition_penalty", "number", 1.0, 0.01, 100, description="1 for none"),
    ParameterSpec("seed", "integer", description="Makes a sample repeatable"),
    ParameterSpec("stop", "strings", description="End before the first of these texts"),
    ParameterSpec("ignore_eos", "boolean", False, description="Go on past an end token"),
    ParameterSpec("logprobs", "boolean", False, description="Return each token's log-probability"),
    ParameterSpec("top_logprobs", "integer", 0, 0, 20, description="And this many likeliest ones"),
    ParameterSpec("presence_penalty", "number", 0.0, -2, 2, description="Once for a used token"),
    ParameterSpec("frequency_penalty", "number", 0.0, -2, 2, description="For each use of a token"),
    ParameterSpec("logit_bias", "json", description="What to add to the logits, by token id"),
    ParameterSpec("json_schema", "json", description="A JSON Schema that the text must fit"),
    ParameterSpec("response_format", "json", description="The same, in OpenAI's form"),
)
_CHAT_PARAMETERS = (
    ParameterSpec("tools", "json", description="The functions that it may call, in OpenAI's form"),
    ParameterSpec("tool_choice", "string", description="auto, none, required or a function's name"),
    ParameterSpec("parallel_tool_calls", "boolean", description="false for one call at most"),
    ParameterSpec("reasoning_effort", "string", description="Such as none, low or high"),
)


class CallPart(msgspec.Struct, array_like=True, gc=False):
    """A part of a tool call. Calls count from 0, and only a call's first part has id and name."""

    index: int
    id: str = ""
    name: str = ""
    # The parts of a call add up to its arguments, as JSON.
    arguments: str = ""


class Piece(msgspec.Struct, array_like=True, gc=False):
    """The text that one generated token adds to an item's output.

    `text` is safe to show. It is empty while a character is incomplete or a stop sequence may be
    starting, and a later piece makes up for it. `token` is the token's own share of the text.
    """

    text: str
    # Set on an item's last piece.
    finish_reason: FinishReason | None = None
    # None if the generator does not know its tokens.
    token_id: int | None = None
    token: str = ""
    logprob: float | None = None
    top: list[tuple[str, float]] = []
    # The model's thinking and its tool calls, neither of which is in `text`.
    reasoning: str = ""
    calls: list[CallPart] = []
    # What was heard, if the item is a recording.
    window: Window | None = None


def joined_calls(pieces: Iterable[Piece]) -> list[CallPart]:
    """Return the tool calls in the pieces, with the parts of each call joined into one."""
    calls: dict[int, list[CallPart]] = {}
    for piece in pieces:
        for part in piece.calls:
            calls.setdefault(part.index, []).append(part)
    return [
        CallPart(index, parts[0].id, parts[0].name, "".join([part.arguments for part in parts]))
        for index, parts in calls.items()
    ]


def generating_signature(chats: bool, without: Collection[str] = ()) -> Signature:
    """Return the signature of a version that generates text, less the parameters in `without`.

    With `chats` it also takes tools, and either `messages`, which holds a role and its content in
    each row, or a `conversation` of OpenAI's messages.
    """
    prompt = TensorSpec("prompt", "STRING", (), optional=chats)
    parameters = _PARAMETERS + _CHAT_PARAMETERS if chats else _PARAMETERS
    return Signature(
        (prompt, *_CHAT_INPUTS) if chats else (prompt,),
        _OUTPUTS + (() if "logprobs" in without else _TOKEN_OUTPUTS) + _FURTHER_OUTPUTS,
        tuple(spec for spec in parameters if spec.name not in without),
    )


def generates(signature: Signature) -> bool:
    """Return whether this is the signature of a version that generates text."""
    return signature.outputs[: len(_OUTPUTS)] == _OUTPUTS and takes(signature, "prompt")


def comparable(outputs: Tensors) -> Tensors:
    """Return a generation's outputs without what differs between equal answers."""
    kept = {name: array for name, array in outputs.items() if name != "cached_tokens"}
    # The first column holds the calls' ids.
    return kept | ({"tool_calls": kept["tool_calls"][:, 1:]} if "tool_calls" in kept else {})


def takes(signature: Signature, name: str) -> bool:
    """Return whether the signature has an input or a parameter of this name."""
    return any(spec.name == name for spec in signature.inputs + signature.parameters)
