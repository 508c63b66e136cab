"""Writes generated text and embeddings as OpenAI's replies."""

import base64
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchline.codecs.generation import pieces_of
from batchline.codecs.openai.requests import Chat, Embed, Generate
from batchline.codecs.tensors import json_tensors
from batchline.core.data.generation import CallPart, Piece, joined_calls
from batchline.core.data.tensors import Array, Tensors
from batchline.core.errors import BadRequest
from batchline.core.versions import Version

_REASONS: dict[str | None, str] = {"eos_token": "stop", "stop_sequence": "stop"}


class Writer:
    """Writes the reply to one completion or chat completion, whole or in chunks."""

    def __init__(self, asked: Generate, version: Version, id: str, created: int) -> None:
        self._chat = isinstance(asked, Chat)
        self._n = asked.n or 1
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{id}", "created": created, "model": str(version)}
        # For each choice that has begun: the characters of its tokens so far.
        self._offsets: Counter[int] = Counter()

    def whole(self, rows: Sequence[Tensors]) -> dict[str, Any]:
        choices = [self._choice(at, pieces_of(row), "message") for at, row in enumerate(rows)]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage(rows)}

    def chunk(self, index: int, piece: Piece) -> dict[str, Any]:
        return self._chunk([self._choice(index, [piece], "delta")])

    def usage_chunk(self, rows: Sequence[Tensors]) -> dict[str, Any]:
        return self._chunk([]) | {"usage": self._usage(rows)}

    def _chunk(self, choices: list[Any]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, index: int, pieces: Sequence[Piece], key: str) -> dict[str, Any]:
        text = "".join([piece.text for piece in pieces])
        role = {} if index in self._offsets else {"role": "assistant"}
        offsets = []
        for piece in pieces:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(piece.token)
        logprobs = None
        if pieces[0].logprob is not None:
            logprobs = _chat_logprobs(pieces) if self._chat else _logprobs(pieces, offsets)
        reason = pieces[-1].finish_reason
        return {
            "index": index,
            **({key: role | _message(pieces, text, key)} if self._chat else {"text": text}),
            "logprobs": logprobs,
            "finish_reason": _REASONS.get(reason, reason),
        }

    def _usage(self, rows: Sequence[Tensors]) -> dict[str, Any]:
        def total(name: str, step: int = 1) -> int:
            return sum(int(row.get(name, 0)) for row in rows[::step])

        # A prompt counts once, however many choices it has.
        prompt, made = total("prompt_tokens", self._n), total("generated_tokens")
        return {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": total("cached_tokens", self._n)},
            "completion_tokens_details": {"reasoning_tokens": total("reasoning_tokens")},
        }


def _message(pieces: Sequence[Piece], text: str, key: str) -> dict[str, Any]:
    """Return the fields of a `message` or a `delta`, whichever `key` names."""
    message: dict[str, Any] = {"content": text}
    # Servers differ in what they call it, and clients in which name they read.
    if reasoning := "".join([piece.reasoning for piece in pieces]):
        message |= dict.fromkeys(("reasoning", "reasoning_content"), reasoning)
    if calls := joined_calls(pieces):
        if key == "delta":
            return message | {"tool_calls": [{"index": c.index} | _call(c) for c in calls]}
        return message | {"content": text or None, "tool_calls": [*map(_call, calls)]}
    return message


def _call(part: CallPart) -> dict[str, Any]:
    if not part.name:
        return {"function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"id": part.id, "type": "function", "function": function}


def embeddings(asked: Embed, version: Version, rows: Sequence[Tensors]) -> dict[str, Any]:
    def entry(index: int, row: Tensors) -> dict[str, Any]:
        vector = _shortened(row["embedding"], asked.dimensions)
        if asked.encoding_format == "base64":
            written: object = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            written = json_tensors.writable(vector)
        cut = {"truncated": bool(row["truncated"])} if "truncated" in row else {}
        return {"object": "embedding", "index": index, "embedding": written, **cut}

    tokens = sum(int(row.get("prompt_tokens", 0)) for row in rows)
    return {
        "object": "list",
        "model": str(version),
        "data": [entry(index, row) for index, row in enumerate(rows)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _shortened(vector: Array, dimensions: int | None) -> Array:
    """Return the vector's first `dimensions` numbers, scaled to length 1."""
    if dimensions is None:
        return vector
    if dimensions > vector.size:
        raise BadRequest(f"the model's vectors have only {vector.size}", "dimensions")
    kept = vector.ravel()[:dimensions].astype(np.float32)
    return kept / max(float(np.linalg.norm(kept)), 1e-12)


def _logprobs(pieces: Sequence[Piece], offsets: list[int]) -> dict[str, Any]:
    return {
        "tokens": [piece.token for piece in pieces],
        "token_logprobs": [piece.logprob for piece in pieces],
        # Of tokens with the same text, the likeliest keeps the key.
        "top_logprobs": [dict(piece.top[::-1]) | {piece.token: piece.logprob} for piece in pieces],
        "text_offset": offsets,
    }


def _chat_logprobs(pieces: Sequence[Piece]) -> dict[str, Any]:
    def entry(token: str, logprob: float | None) -> dict[str, Any]:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    content = [
        entry(piece.token, piece.logprob) | {"top_logprobs": [entry(*top) for top in piece.top]}
        for piece in pieces
    ]
    return {"content": content}
