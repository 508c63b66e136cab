"""Reads and writes DJL Serving's schema for generated text."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from batchline.codecs import strict_json
from batchline.codecs.djl import tensor_json
from batchline.codecs.generation import pieces_of, prompt_items
from batchline.codecs.native.json_body import read_parameters
from batchline.codecs.tensors import json_sizes, json_tensors
from batchline.core.data.generation import Piece, takes
from batchline.core.data.items import Items
from batchline.core.data.limits import Limits
from batchline.core.data.tensors import Tensors
from batchline.core.errors import BadRequest
from batchline.core.versions import Version

JSON_LINES = "application/jsonlines"
NAMES = {"prompt": "inputs", "parameters.stop": "parameters.stop_sequences"}

_SWITCHES = ("details", "decoder_input_details", "do_sample", "return_full_text", "stream")


class _GenerationBody(msgspec.Struct, forbid_unknown_fields=True):
    inputs: str | list[str]
    parameters: Raw = Raw(b"null")
    stream: bool | None = None


_BODY = msgspec.json.Decoder(_GenerationBody)


class DjlGenerationRequest:
    """Reads a DJL request for generated text, and writes the replies to it.

    A body that is not JSON is the prompt itself.
    """

    def __init__(self, body: bytes, limits: Limits) -> None:
        if not tensor_json.looks_like_json(body):
            try:
                body = json_tensors.encode({"inputs": body.decode()})
            except UnicodeError:
                raise BadRequest("the body is neither JSON nor UTF-8 text") from None
        json_sizes.check_values(body, limits)
        read = strict_json.decode(body, _BODY)
        self._limits = limits
        self._listed = isinstance(read.inputs, list)
        self._prompts = [read.inputs] if isinstance(read.inputs, str) else read.inputs
        given = {k: v for k, v in read_parameters(read.parameters, limits).items() if v is not None}
        switches = {name: given.pop(name) for name in _SWITCHES if name in given}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise BadRequest("expected true or false", f"parameters.{name}")
        if switches.get("decoder_input_details"):
            raise BadRequest("this option is not supported", "parameters.decoder_input_details")
        self.stream = switches.get("stream") if read.stream is None else read.stream
        if self.stream and self._listed:
            raise BadRequest("a stream takes one text, not a list", "inputs")
        self._details, self._full_text = switches.get("details"), switches.get("return_full_text")
        samples = switches.get("do_sample", given.keys() & {"temperature", "top_k", "top_p"})
        given["temperature"] = given.get("temperature", 1.0) if samples else 0.0
        if "stop_sequences" in given:
            given["stop"] = given.pop("stop_sequences")
        self._parameters = {"max_new_tokens": 30} | given

    def items(self, version: Version) -> Items:
        scored = (self.stream or self._details) and takes(version.signature, "logprobs")
        parameters = self._parameters | ({"logprobs": True} if scored else {})
        rows = [{"prompt": prompt} for prompt in self._prompts]
        return prompt_items(version, rows, [parameters] * len(rows), self._limits)

    def whole(self, rows: Sequence[Tensors]) -> object:
        """Return the reply to a request that is not streamed."""
        answers = []
        for prompt, row in zip(self._prompts, rows, strict=True):
            answers.append(answer := self._ending(prompt, row))
            if self._details:
                pieces = pieces_of(row)
                texts = [p.text if p.token_id is None else p.token for p in pieces]
                answer["details"]["tokens"] = list(map(_token, pieces, texts))
        return answers if self._listed else answers[0]

    def line(self, piece: Piece, outputs: Tensors | None = None) -> bytes:
        """Encode one line of a stream. Pass the item's `outputs` with the last piece."""
        ending = self._ending(self._prompts[0], outputs) if outputs else {}
        return json_tensors.encode({"token": _token(piece, piece.text)} | ending) + b"\n"

    def _ending(self, prompt: str, outputs: Tensors) -> dict[str, Any]:
        text = (prompt if self._full_text else "") + outputs["text"].item()
        details = {
            "finish_reason": outputs["finish_reason"].item(),
            "generated_tokens": int(outputs["generated_tokens"]),
            "inputs": prompt,
        }
        return {"generated_text": text} | ({"details": details} if self._details else {})


def error_line(message: str) -> bytes:
    """Encode the line that ends a failed stream.

    DJL's code gives it one shape and its manual another, so it has the fields of both.
    """
    line = {
        "token": {"id": -1, "text": "", "log_prob": -1, "special_token": True},
        "generated_text": "",
        "details": {"finish_reason": "error", "generated_tokens": None, "inputs": None},
        "code": 424,
        "error": message,
    }
    return json_tensors.encode(line) + b"\n"


def _token(piece: Piece, text: str) -> dict[str, Any]:
    known = piece.token_id is not None
    token = {"id": piece.token_id if known else -1, "text": text, "log_prob": piece.logprob}
    return token | ({"special_token": True} if known and piece.finish_reason == "eos_token" else {})
