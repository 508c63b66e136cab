"""A chat model with no framework that plays its part by rule, as a `python` version's model.py.

Given tools, it reasons and calls each that it may, unless a tool has just answered. Given a schema,
it writes a value that fits. Told "echo", it writes what it was sent, and told "fail", it soon does.
"""

import json

import msgspec

from batchline.core.data.generation import CallPart, Piece, generating_signature
from batchline.core.errors import ModelError
from workers.generation import runtime
from workers.generation.generator import TOOL_MODES, Generator

_VALUES = {"string": "Paris", "integer": 3}


def fitting(schema):
    properties = schema.get("properties", {})
    return json.dumps({name: _VALUES[each["type"]] for name, each in properties.items()})


def thirds(text):
    size = len(text) // 3 + 1
    return [text[at : at + size] for at in range(0, len(text), size)]


def script(generation):
    sampling, prompt = generation.sampling, generation.prompt
    last = {"role": "user", "content": prompt} if isinstance(prompt, str) else prompt[-1]
    if last["content"] == "echo":
        sent = {"prompt": prompt, "owner": generation.owner, "sampling": sampling}
        return [Piece(msgspec.json.encode(sent).decode(), "eos_token")]
    if last["content"] == "fail":
        return [Piece("So"), ModelError("asked to")]
    pieces = [Piece("", reasoning=part) for part in thirds("Let me think.")]
    if sampling.tools and sampling.tool_choice != "none" and last["role"] != "tool":
        earlier = sum(message["role"] == "tool" for message in prompt)
        functions = [tool["function"] for tool in sampling.tools]
        functions = [f for f in functions if sampling.tool_choice in (*TOOL_MODES, f["name"])]
        for at, function in enumerate(functions[: None if sampling.parallel_tool_calls else 1]):
            pieces += [Piece("", calls=[CallPart(at, f"call_{at + earlier}", function["name"])])]
            parts = thirds(fitting(function.get("parameters", {})))
            pieces += [Piece("", calls=[CallPart(at, arguments=part)]) for part in parts]
        return [*pieces, Piece("", "tool_calls")]
    heard = [] if isinstance(prompt, str) else [m["content"] for m in prompt if m["role"] == "tool"]
    text = f"Heard {' and '.join(heard) or 'nothing'}."
    text = text if sampling.json_schema is None else fitting(sampling.json_schema)
    return [*pieces, *map(Piece, thirds(text)), Piece("", "eos_token")]


class Actor(Generator):
    signature = generating_signature(chats=True, without=("logprobs", "top_logprobs"))

    def open(self, generation):
        generation.state = script(generation)
        generation.prompt_tokens, generation.cached_tokens = 10, 4

    def advance(self, steps):
        for generation, _ in steps:
            piece = generation.state[len(generation.pieces)]
            if isinstance(piece, ModelError):
                generation.error = piece
                continue
            generation.generated_tokens += 1
            generation.reasoning_tokens += bool(piece.reasoning)
            if generation.generated_tokens == generation.sampling.max_new_tokens:
                piece.finish_reason = "length"
            generation.pieces.append(piece)

    def close(self, generation):
        pass


class Model(runtime.Rolling):
    def __init__(self):
        super().__init__(Actor())
