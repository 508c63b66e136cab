"""Reads the streamed reply of an OpenAI-compatible server into pieces."""

import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from batchline.core.data.generation import CallPart, FinishReason, Piece
from batchline.core.errors import ModelError
from workers.generation.generator import TOOL_MODES, Sampling


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    # vLLM's name, and llama.cpp's. A server that sends both sends the same text in each.
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _ChunkChoice(msgspec.Struct):
    text: str | None = None
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None
    # vLLM's: the stop sequence that was found.
    stop_reason: Any = None


class _TokenDetails(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _StreamChunk(msgspec.Struct):
    choices: list[_ChunkChoice] = []
    usage: _Usage | None = None
    error: Any = None
    # Only llama.cpp sends this.
    timings: Any = None


_decode_chunk = msgspec.json.Decoder(_StreamChunk).decode


@dataclass
class _OpenCall:
    """A tool call as far as the server has sent it. It gets its `index` once it has a name."""

    id: str
    index: int | None = None
    arguments: str = ""


class ReplyReader:
    """Turns one reply's events into pieces, and checks that the server did what it was asked.

    `server` is how errors name it.
    """

    def __init__(self, sampling: Sampling, server: str) -> None:
        self.usage = _Usage()
        self.began = False
        self.from_llama_cpp = False
        self._sampling = sampling
        self._server = server
        self._piece = Piece("")
        self._texts: list[str] = []
        self._by_place: dict[int | None, _OpenCall] = {}
        self._named: list[_OpenCall] = []
        one = not sampling.parallel_tool_calls or sampling.tool_choice not in TOOL_MODES
        self._max_calls = 1 if one else None

    def read(self, data: bytes) -> Piece | None:
        """Read one event, and return its piece if it has one.

        The last piece waits for `finish`, since the usage comes after it.
        """
        chunk, piece = _decode_chunk(data), self._piece
        if chunk.error:
            raise ModelError(f"{self._server} failed: {said(data)}")
        self.began, self.usage = True, chunk.usage or self.usage
        self.from_llama_cpp |= chunk.timings is not None
        for choice in chunk.choices[:1]:
            delta = choice.delta
            self._texts.append(choice.text or delta.content or delta.refusal or "")
            piece.text += self._texts[-1]
            piece.reasoning += delta.reasoning or delta.reasoning_content or ""
            for call in delta.tool_calls or ():
                piece.calls += self._parts(call)
            piece.finish_reason = piece.finish_reason or self._reason(choice)
        if piece.finish_reason or not (piece.text or piece.reasoning or piece.calls):
            return None
        self._piece = Piece("")
        return piece

    def finish(self) -> Piece:
        """Return the last piece, once the reply has ended."""
        piece, sampling = self._piece, self._sampling
        if piece.finish_reason is None:
            raise ModelError(f"{self._server}'s stream ended before its text did")
        # A server need not say that a stop sequence cut its answer short.
        whole = piece.finish_reason == "eos_token" and not sampling.stop
        if self._named:
            if piece.finish_reason == "eos_token":
                piece.finish_reason = "tool_calls"
                bare = [at for at, call in enumerate(self._named) if not call.arguments]
                piece.calls += [CallPart(at, arguments="{}") for at in bare]
        elif whole and sampling.tool_choice not in ("auto", "none"):
            raise ModelError(f"{self._server} called no tool, though tool_choice requires it")
        elif whole and sampling.json_schema is not None:
            try:
                msgspec.json.decode("".join(self._texts), type=msgspec.Raw)
            except (msgspec.DecodeError, RecursionError):
                raise ModelError(f"{self._server} did not answer in JSON, as asked") from None
        return piece

    def _parts(self, delta: _CallDelta) -> Iterator[CallPart]:
        """Yield what a delta adds to its call.

        Some servers repeat the id and the name, and some tell their calls apart by the id alone.
        """
        function, call = delta.function or _FunctionDelta(), self._by_place.get(delta.index)
        if call is None or (function.name and delta.id and call.id not in ("", delta.id)):
            call = self._by_place[delta.index] = _OpenCall("")
        call.id = call.id or delta.id or ""
        call.arguments += function.arguments or ""
        if call.index is not None:
            if function.arguments:
                yield CallPart(call.index, arguments=function.arguments)
        elif function.name and len(self._named) != self._max_calls:
            if self._sampling.tool_choice not in (*TOOL_MODES, function.name):
                raise ModelError(f"{self._server} called another tool than tool_choice names")
            call.index = len(self._named)
            self._named.append(call)
            id = call.id or f"call_{secrets.token_hex(12)}"
            yield CallPart(call.index, id, function.name, call.arguments)

    def _reason(self, choice: _ChunkChoice) -> FinishReason | None:
        if choice.finish_reason == "length":
            return "length"
        if choice.finish_reason not in (None, "stop", "tool_calls"):
            raise ModelError(f"{self._server} ended the text with {choice.finish_reason!s:.80}")
        if isinstance(choice.stop_reason, str):
            return "stop_sequence"
        return "eos_token" if choice.finish_reason else None


async def events(response: httpx.Response, max_bytes: int) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event."""
    rest, size = b"", 0
    async for received in response.aiter_bytes():
        if (size := size + len(received)) > max_bytes:
            raise ModelError(f"the remote reply is over {max_bytes} bytes")
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield data


def said(body: bytes) -> str:
    """Return the message of a server's error."""
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:500]
    except (ValueError, TypeError, KeyError, RecursionError):
        return body[:500].decode(errors="replace").strip() or "no reason given"
