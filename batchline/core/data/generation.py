"""Defines the inputs, outputs and parameters of every version that generates text."""

from collections.abc import Collection
from typing import Literal

import msgspec

from batchline.core.data.parameters import ParameterSpec
from batchline.core.data.signature import Signature, TensorSpec

FinishReason = Literal["length", "eos_token", "stop_sequence"]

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
REASONING = TensorSpec("reasoning", "STRING", (), optional=True)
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
)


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
    # What a remote server sent as the model's thinking, apart from its text.
    reasoning: str = ""


def generating_signature(chats: bool, without: Collection[str] = ()) -> Signature:
    """Return the signature of a version that generates text, less the parameters in `without`.

    With `chats` it also takes `messages`, which holds a role and its content in each row.
    """
    prompt = TensorSpec("prompt", "STRING", (), optional=chats)
    messages = TensorSpec("messages", "STRING", (-1, 2), optional=True)
    return Signature(
        (prompt, messages) if chats else (prompt,),
        _OUTPUTS if "logprobs" in without else _OUTPUTS + _TOKEN_OUTPUTS,
        tuple(spec for spec in _PARAMETERS if spec.name not in without),
    )


def generates(signature: Signature) -> bool:
    """Return whether this is the signature of a version that generates text."""
    return signature.outputs[: len(_OUTPUTS)] == _OUTPUTS and takes(signature, "prompt")


def takes(signature: Signature, name: str) -> bool:
    """Return whether the signature has an input or a parameter of this name."""
    return any(spec.name == name for spec in signature.inputs + signature.parameters)
