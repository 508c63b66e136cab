"""Defines one item's generation, and the interface of the models that advance it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec
import numpy as np

from batchline.core.data.generation import Piece
from batchline.core.data.parameters import Parameters
from batchline.core.data.signature import Signature
from batchline.core.data.tensors import Tensors, object_array
from batchline.core.errors import InvalidInput, ItemError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256

# A text to continue, or a chat's messages, each with a `role` and a `content`.
Prompt: TypeAlias = str | list[dict[str, str]]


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

    # The generator keeps the rest.
    prompt_tokens: int = 0
    generated_tokens: int = 0
    # The most that it will ever hold in the cache.
    cache_tokens: int = 0
    # Tokens that the model must read before the next piece: the prompt's at first, and then one.
    unread: int = 1
    state: Any = None

    @property
    def ended(self) -> bool:
        return self.error is not None or bool(self.pieces and self.pieces[-1].finish_reason)

    def outputs(self) -> Tensors:
        """Return the outputs of a generation that has finished."""
        pieces, count = self.pieces, len(self.pieces)
        outputs = {
            "text": object_array(["".join([piece.text for piece in pieces])], ()),
            "finish_reason": object_array([pieces[-1].finish_reason], ()),
            "prompt_tokens": np.array(self.prompt_tokens, np.int32),
            "generated_tokens": np.array(self.generated_tokens, np.int32),
        }
        if reasoning := "".join([piece.reasoning for piece in pieces]):
            outputs["reasoning"] = object_array([reasoning], ())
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
    if ("prompt" in inputs) == ("messages" in inputs):
        raise InvalidInput("expected either prompt or messages", "prompt")
    prompt: Prompt
    if "prompt" in inputs:
        prompt = inputs["prompt"].item()
    else:
        prompt = [{"role": role, "content": text} for role, text in inputs["messages"].tolist()]
    if not prompt:
        raise InvalidInput("it is empty", input_name(prompt))
    sampling = msgspec.convert(parameters, Sampling)
    lengths = [len(stop) for stop in sampling.stop]
    if len(lengths) > MAX_STOPS or not all(0 < length <= MAX_STOP_LENGTH for length in lengths):
        problem = f"expected at most {MAX_STOPS} texts of 1 to {MAX_STOP_LENGTH} characters"
        raise InvalidInput(problem, "parameters.stop")
    if sampling.top_logprobs and not sampling.logprobs:
        raise InvalidInput("it needs logprobs to be true", "parameters.top_logprobs")
    return Generation(prompt, sampling)


def input_name(prompt: Prompt) -> str:
    return "prompt" if isinstance(prompt, str) else "messages"


# A generation, and how many of its unread tokens to read now.
Step: TypeAlias = tuple[Generation, int]


class Generator(ABC):
    """A model that advances many sequences in one call."""

    signature: Signature
    # The sum of `cache_tokens` over the running generations. No single one may need more.
    max_cache_tokens: int = 0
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
