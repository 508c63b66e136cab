"""Generates text on an OpenAI-compatible server, such as vLLM."""

import asyncio
import queue
import ssl
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import unquote

import httpx
import msgspec

from batchline.core.config.remote_options import RemoteOptions, parse_address
from batchline.core.data.generation import FinishReason, Piece, generating_signature
from batchline.core.errors import InvalidInput, InvalidOutput, ItemError, ModelError, WorkerCrashed
from workers.generation.generator import Generation, Generator, Sampling, Step, input_name
from workers.runtimes.remote.access import admit, reply_limits
from workers.runtimes.remote.calls import Down, timed_out

# How long a tick waits for news, during which the worker's other versions wait too.
_TICK_SECONDS = 0.005
_PASSING_STATUSES = (429, 502, 503, 504)
_SIGNATURE = generating_signature(chats=True, without=("logprobs", "top_logprobs"))
# Each option with the value that turns it off. OpenAI's API has only top_p, and TGI refuses its 1.
_TURNED_OFF: dict[str, float] = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class _Delta(msgspec.Struct):
    content: str | None = None
    # vLLM's name, and llama.cpp's. A server that sends both sends the same text in each.
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChunkChoice(msgspec.Struct):
    text: str | None = None
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None
    # vLLM's: the stop sequence that was found.
    stop_reason: Any = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _StreamChunk(msgspec.Struct):
    choices: list[_ChunkChoice] = []
    usage: _Usage | None = None
    error: Any = None


@dataclass
class _RemoteGeneration:
    news: queue.SimpleQueue[Piece | ItemError] = field(default_factory=queue.SimpleQueue)
    usage: _Usage = field(default_factory=_Usage)
    running: Future[None] | None = None
    began: bool = False


class OpenAIGenerator(Generator):
    """A generator whose model is on an OpenAI-compatible server.

    Each sequence is a streamed call of its own, which that server batches. A tick collects the
    pieces that have arrived.
    """

    signature = _SIGNATURE

    def __init__(self, options: RemoteOptions) -> None:
        address = parse_address(options.url)
        assert address
        self._options = options
        self._base, self._model = f"{address.server}/v1", unquote(address.model)
        self._headers = {p: admit(self._base + p) for p in ("/completions", "/chat/completions")}
        self._arrived = threading.Event()
        # The part of `_TURNED_OFF` that the server takes; None until a call has shown it.
        self._taken: dict[str, float] | None = None

    def open(self, generation: Generation) -> None:
        if generation.pieces:
            raise WorkerCrashed("the stream was interrupted, and a remote model cannot resume it")
        generation.state = _RemoteGeneration()

    def advance(self, steps: Sequence[Step]) -> None:
        for generation, _ in steps:
            if generation.state.running is None:
                coroutine = self._run(generation, generation.state)
                generation.state.running = asyncio.run_coroutine_threadsafe(coroutine, _loop())
        self._arrived.wait(_TICK_SECONDS)
        self._arrived.clear()
        for generation, _ in steps:
            call: _RemoteGeneration = generation.state
            while not call.news.empty():
                news = call.news.get()
                if isinstance(news, ItemError):
                    generation.error = news
                else:
                    generation.pieces.append(news)
            generation.prompt_tokens = call.usage.prompt_tokens
            generation.generated_tokens = call.usage.completion_tokens or len(generation.pieces)

    def close(self, generation: Generation) -> None:
        """Hang up, which tells the server to stop generating."""
        if generation.state.running:
            generation.state.running.cancel()

    async def _run(self, generation: Generation, call: _RemoteGeneration) -> None:
        """Make the call, and queue its last piece or its error. Errors never name the address."""
        last: Piece | ItemError
        try:
            last = await self._follow(generation, call)
        except ItemError as error:
            last = error.bare()
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            last = timed_out(self._options)
        except msgspec.DecodeError as error:
            last = InvalidOutput(f"the remote server's reply cannot be read: {error}")
        except Exception as error:
            last = ModelError(f"the call to the remote server failed: {type(error).__name__}")
        call.news.put(last)
        self._arrived.set()

    async def _follow(self, generation: Generation, call: _RemoteGeneration) -> Piece:
        """Stream one generation, and return its last piece.

        Options that are off are sent too, or the server would apply defaults of its own. A server
        that refuses one, by its status or its first event, is not sent it again.
        """
        fields = _fields(generation.sampling)
        off = _TURNED_OFF if self._taken is None else self._taken
        while True:
            try:
                last = await self._read(await self._post(generation, off | fields), call)
            except (InvalidInput, ModelError) as error:
                fewer = {name: v for name, v in off.items() if name not in error.message}
                if fewer == off and self._taken is None and isinstance(error, InvalidInput):
                    fewer = {name: v for name, v in off.items() if name == "top_p"}
                if fewer == off or call.began:
                    raise
                off = fewer
            else:
                self._taken = off
                return last

    async def _read(self, response: httpx.Response, call: _RemoteGeneration) -> Piece:
        reason: FinishReason | None = None
        text = thought = ""
        try:
            async for data in _events(response):
                chunk = msgspec.json.decode(data, type=_StreamChunk)
                if chunk.error:
                    raise ModelError(f"the remote server failed: {_said(data)}")
                call.began, call.usage = True, chunk.usage or call.usage
                for choice in chunk.choices[:1]:
                    text += choice.text or choice.delta.content or ""
                    thought += choice.delta.reasoning or choice.delta.reasoning_content or ""
                    reason = reason or _reason(choice)
                # The last piece waits for the usage, which comes after it.
                if (text or thought) and not reason:
                    call.news.put(Piece(text, reasoning=thought))
                    self._arrived.set()
                    text = thought = ""
        finally:
            await response.aclose()
        if reason is None:
            raise ModelError("the remote server's stream ended before its text did")
        return Piece(text, reason, reasoning=thought)

    async def _post(self, generation: Generation, fields: dict[str, Any]) -> httpx.Response:
        name = input_name(generation.prompt)
        path = "/completions" if name == "prompt" else "/chat/completions"
        request = _client().build_request(
            "POST",
            self._base + path,
            json={"model": self._model, name: generation.prompt, **fields},
            headers=self._headers[path],
            timeout=self._options.timeout_ms / 1000,
        )
        for attempt in range(self._options.retries + 1):
            await asyncio.sleep(0.1 * (2**attempt - 1))
            try:
                response = await _client().send(request, stream=True)
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                raise
            except httpx.TransportError as error:
                failure = Down(f"the remote server cannot be reached: {type(error).__name__}")
                continue
            if (status := response.status_code) == 200:
                return response
            said = _said(await anext(response.aiter_bytes(2**16), b""))
            await response.aclose()
            message = f"the remote server answered {status}: {said}"
            if status not in _PASSING_STATUSES:
                raise InvalidInput(message, name) if status in (400, 422) else ModelError(message)
            failure = Down(message)
        raise failure


def _fields(sampling: Sampling) -> dict[str, Any]:
    fields = {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    usual = Sampling(1)
    for name in (*_TURNED_OFF, "seed", "stop", "ignore_eos"):
        if getattr(sampling, name) != getattr(usual, name):
            fields[name] = getattr(sampling, name)
    return fields


def _reason(choice: _ChunkChoice) -> FinishReason | None:
    if choice.finish_reason == "length":
        return "length"
    if choice.finish_reason not in (None, "stop"):
        raise ModelError(f"the remote server ended the text with {choice.finish_reason!s:.80}")
    if isinstance(choice.stop_reason, str):
        return "stop_sequence"
    return "eos_token" if choice.finish_reason else None


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    rest, size = b"", 0
    async for received in response.aiter_bytes():
        if (size := size + len(received)) > (limit := reply_limits().max_body_bytes):
            raise ModelError(f"the remote reply is over {limit} bytes")
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield data


def _said(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:500]
    except (ValueError, TypeError, KeyError, RecursionError):
        return body[:500].decode(errors="replace").strip() or "no reason given"


@cache
def _client() -> httpx.AsyncClient:
    # A proxy from the environment, or a redirect, would be an address that nobody allowed.
    return httpx.AsyncClient(
        trust_env=False,
        follow_redirects=False,
        verify=ssl.create_default_context(),
        limits=httpx.Limits(max_connections=None),
        headers={"accept-encoding": "identity"},
    )


_starting = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _started_loop()


@cache
def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="openai", daemon=True).start()
    return loop
