"""Defines one item's generation, and the interface of the models that advance it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta

from batchline.core.data import chat, json_text
from batchline.core.data.generation import Piece, joined_calls
from batchline.core.data.parameters import MAX_JSON_CHARACTERS, Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Misfit, Tensors, object_array
from batchline.core.data.transcription import AUDIO, Recording, read_recording, transcript_outputs
from batchline.core.errors import InvalidInput, ItemError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_SCHEMA_CHARACTERS, MAX_CONVERSATION_CHARACTERS = 2**17, 2**25
# Counted by their commas and brackets, before any is decoded.
MAX_CONVERSATION_VALUES = 2**21
MAX_BIASES = 1024
TOOL_MODES = chat.TOOL_MODES

_INPUTS = ("prompt", "messages", "conversation")
_Biases = Annotated[
    dict[Annotated[int, Meta(ge=0, lt=2**31)], Annotated[float, Meta(ge=-100, le=100)]],
    Meta(max_length=MAX_BIASES),
]

# A text to continue, or a chat's messages.
Prompt: TypeAlias = str | list[chat.Message]


class Sampling(msgspec.Struct, frozen=True):
    """An item's parameters, whose types and ranges the signature has checked."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    # Each is {"type": "function", "function": {"name", …}}, and no two have one name.
    tools: list[dict[str, Any]] = []
    # One of TOOL_MODES, or the name of a function to call exactly once.
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    # What the text must fit. `response_format` says the same to a server of OpenAI's protocol.
    json_schema: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: Annotated[str, Meta(pattern=r"^[a-z]{1,16}\Z")] | None = None


@dataclass(eq=False)
class Generation:
    """One item's prompt, and the pieces that have been generated for it so far.

    `pieces` may start with those of an earlier attempt, which a generator must go on from.
    """

    prompt: Prompt
    sampling: Sampling
    pieces: list[Piece] = field(default_factory=list)
    deadline: float = math.inf
    # It shares no call of the generator with another.
    alone: bool = False
    error: ItemError | None = None
    # Stands for the caller's key. Only one owner's prompts share a cached prefix, and "" has none.
    owner: str = ""
    # Set for speech to transcribe, which has no prompt or sampling.
    recording: Recording | None = None

    # The generator keeps the rest.
    prompt_tokens: int = 0
    generated_tokens: int = 0
    # How many of the prompt's came from a cache, and how many of the generated were reasoning.
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    # The most that it will ever hold in the cache.
    cache_tokens: int = 0
    # Tokens that the model must read before the next piece: the prompt's at first, and then one.
    unread: int = 1
    state: Any = None

    @property
    def ended(self) -> bool:
        return self.error is not None or bool(self.pieces and self.pieces[-1].finish_reason)

    @property
    def image_urls(self) -> list[str]:
        return [] if isinstance(self.prompt, str) else chat.image_urls(self.prompt)

    def outputs(self) -> Tensors:
        """Return the outputs of a generation that has finished."""
        pieces, count = self.pieces, len(self.pieces)
        text = "".join([piece.text for piece in pieces])
        if self.recording:
            return transcript_outputs(self.recording, text, [p.window for p in pieces if p.window])
        outputs = {
            "text": object_array([text], ()),
            "finish_reason": object_array([pieces[-1].finish_reason], ()),
            "prompt_tokens": np.array(self.prompt_tokens, np.int32),
            "generated_tokens": np.array(self.generated_tokens, np.int32),
        }
        if reasoning := "".join([piece.reasoning for piece in pieces]):
            outputs["reasoning"] = object_array([reasoning], ())
        if calls := joined_calls(pieces):
            cells = [cell for call in calls for cell in (call.id, call.name, call.arguments)]
            outputs["tool_calls"] = object_array(cells, (len(calls), 3))
        for name in ("cached_tokens", "reasoning_tokens"):
            if tokens_counted := getattr(self, name):
                outputs[name] = np.array(tokens_counted, np.int32)
        if self.sampling.logprobs:
            outputs["token_ids"] = np.array([piece.token_id for piece in pieces], np.int32)
            outputs["tokens"] = object_array([piece.token for piece in pieces], (count,))
            outputs["logprobs"] = np.array([piece.logprob for piece in pieces], np.float32)
        if self.sampling.top_logprobs:
            tokens, logprobs = zip(*[pair for piece in pieces for pair in piece.top], strict=True)
            outputs["top_tokens"] = object_array(tokens, (count, -1))
            outputs["top_logprobs"] = np.array(logprobs, np.float32).reshape(count, -1)
        return outputs


def read_item(inputs: Tensors, parameters: Parameters) -> Generation:
    """Turn an item into a generation. Raise InvalidInput for what a signature cannot check."""
    if AUDIO.name in inputs:
        return Generation("", Sampling(0), recording=read_recording(inputs, parameters))
    prompt = _read_prompt(inputs)
    sampling = _read_sampling(parameters)
    if sampling.tools and isinstance(prompt, str):
        raise InvalidInput("they need messages, not a prompt", "parameters.tools")
    return Generation(prompt, sampling)


def _read_prompt(inputs: Tensors) -> Prompt:
    given = [name for name in _INPUTS if name in inputs]
    if len(given) != 1:
        raise InvalidInput("expected either prompt or messages or conversation", "prompt")
    (name,) = given
    prompt: Prompt = inputs[name].tolist()
    if name == "messages":
        prompt = [{"role": role, "content": text} for role, text in inputs[name].tolist()]
    elif name == "conversation" and (text := inputs[name].item()):
        if sum(map(text.count, ",[{")) > MAX_CONVERSATION_VALUES:
            raise InvalidInput(f"it has over {MAX_CONVERSATION_VALUES} commas and brackets", name)
        prompt = chat.read_messages(_decoded(text, MAX_CONVERSATION_CHARACTERS, name), name)
    if not prompt:
        raise InvalidInput("it is empty", name)
    return prompt


def _read_sampling(parameters: Parameters) -> Sampling:
    fields = dict(parameters)

    def read(name: str, limit: int, check: Callable[[object, str], Any]) -> None:
        if name in fields:
            place = f"parameters.{name}"
            fields[name] = check(_decoded(fields[name], limit, place), place)

    read("tools", MAX_JSON_CHARACTERS, chat.read_tools)
    read("logit_bias", MAX_JSON_CHARACTERS, lambda v, place: chat.convert(v, _Biases, place))
    read("json_schema", MAX_SCHEMA_CHARACTERS, lambda v, place: chat.convert(v, dict, place))
    read("response_format", MAX_SCHEMA_CHARACTERS, chat.read_format)
    if form := fields.get("response_format"):
        if "json_schema" in fields:
            raise InvalidInput("expected either it or response_format", "parameters.json_schema")
        named = form.get("json_schema")
        fields["json_schema"] = named["schema"] if named else {"type": "object"}
    elif "json_schema" in fields:
        named = {"name": "response", "schema": fields["json_schema"]}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    sampling: Sampling = chat.convert(fields, Sampling, "parameters")
    choice, names = sampling.tool_choice, [tool["function"]["name"] for tool in sampling.tools]
    if choice == "required" and not names:
        raise InvalidInput("it needs tools", "parameters.tool_choice")
    if choice not in (*TOOL_MODES, *names):
        raise InvalidInput(f"no tool is named {choice[:128]!r}", "parameters.tool_choice")
    lengths = [len(stop) for stop in sampling.stop]
    if len(lengths) > MAX_STOPS or not all(0 < length <= MAX_STOP_LENGTH for length in lengths):
        problem = f"expected at most {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH} characters"
        raise InvalidInput(problem, "parameters.stop")
    if sampling.top_logprobs and not sampling.logprobs:
        raise InvalidInput("it needs logprobs to be true", "parameters.top_logprobs")
    return sampling


def _decoded(text: str, max_characters: int, place: str) -> Any:
    try:
        return json_text.from_text(text, max_characters)
    except Misfit as error:
        raise InvalidInput(str(error), place) from None


def input_name(prompt: Prompt) -> str:
    return "prompt" if isinstance(prompt, str) else "messages"


# A generation, and how many of its unread tokens to read now.
Step: TypeAlias = tuple[Generation, int]


class Generator(ABC):
    """A model that advances many sequences in one call."""

    signature: Signature
    # The sum of `cache_tokens` over the running generations. No single one may need more.
    max_cache_tokens: int = 0
    # The memory that its cache takes when it is full.
    cache_bytes: int = 0
    # The worker sets this if that is more than its budget allows. No prefix is then kept.
    over_budget: bool = False
    # How many tokens of prompts one tick reads.
    prefill_tokens: int = 256

    @abstractmethod
    def open(self, generation: Generation) -> None:
        """Check and measure a generation, allocating nothing yet. Raise ItemError to refuse it."""

    @abstractmethod
    def advance(self, steps: Sequence[Step]) -> None:
        """Read the tokens, and add a piece to each generation that has none left unread.

        If this raises, no generation has changed, so the steps can be tried again in halves.
        A failure that is clearly one generation's goes in its `error` instead.
        """

    @abstractmethod
    def close(self, generation: Generation) -> None:
        """Free what an opened generation holds."""
