"""Generates text on an OpenAI-compatible server, such as vLLM."""

import asyncio
import queue
import re
import secrets
import ssl
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import unquote

import httpx
import msgspec

from batchline.core.config.remote_options import RemoteOptions, parse_address
from batchline.core.data.chat import Message
from batchline.core.data.generation import Piece, generating_signature
from batchline.core.errors import (
    Forbidden,
    InvalidInput,
    InvalidOutput,
    ItemError,
    ModelError,
    WorkerCrashed,
)
from batchline.core.urls import check_url
from workers.generation.generator import (
    TOOL_MODES,
    Generation,
    Generator,
    Sampling,
    Step,
    input_name,
)
from workers.runtimes.remote.access import admit, reply_limits
from workers.runtimes.remote.calls import Down, TimedOut
from workers.runtimes.remote.openai_stream import ReplyReader, events, said

PATHS = {"prompt": "/completions", "messages": "/chat/completions"}

_PASSING_STATUSES = (429, 502, 503, 504)
# Each option with the value that turns it off. OpenAI's API has only top_p, and TGI refuses its 1.
_TURNED_OFF: dict[str, float] = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
# These go to the server under their own names, if the item sets them.
_PASSED = (
    *_TURNED_OFF, "seed", "stop", "ignore_eos", "presence_penalty", "frequency_penalty",
    "logit_bias", "response_format", "reasoning_effort",
)  # fmt: skip
# They keep one key from another's cached prefixes: vLLM's by a salt, and llama.cpp's by no cache.
_PRIVATE = ("cache_salt", "cache_prompt")
_INLINE_IMAGE = re.compile(r"data:image/[\w.+-]+;base64,", re.ASCII)
_USUAL = Sampling(1)


@dataclass(frozen=True)
class Server:
    """Says where an OpenAI-compatible server is, and how to call it."""

    # Up to and with `/v1`.
    base_url: str
    model: str
    client: Callable[[], httpx.AsyncClient]
    # For each of PATHS.
    headers: Mapping[str, Mapping[str, str]]
    # The longest that it may send nothing.
    timeout_ms: int
    retries: int
    max_reply_bytes: int
    # What errors call it. Callers read them, so they never name its address.
    name: str = "the remote server"
    # The URLs under which it may be sent to fetch a caller's images; "*" is any on the web.
    image_urls: Sequence[str] = ()
    share_prefixes: bool = False


def remote_server(options: RemoteOptions) -> Server:
    """Return the server of a `remote` version. Raise Forbidden unless an operator allowed it."""
    address = parse_address(options.url)
    assert address
    base = f"{address.server}/v1"
    return Server(
        base,
        unquote(address.model),
        _client,
        {path: admit(base + path) for path in PATHS.values()},
        options.timeout_ms,
        options.retries,
        reply_limits().max_body_bytes,
        image_urls=options.image_urls,
        share_prefixes=options.share_prefixes,
    )


@dataclass
class ServerCall:
    """The call that one generation makes, and the pieces that it has not handed over yet."""

    reader: ReplyReader
    news: queue.SimpleQueue[Piece | ItemError] = field(default_factory=queue.SimpleQueue)
    running: Future[None] | None = None


class OpenAIGenerator(Generator):
    """A generator whose model is on an OpenAI-compatible server.

    Each sequence is a streamed call of its own, which that server batches. A tick collects the
    pieces that have arrived.
    """

    signature = generating_signature(chats=True, without=("logprobs", "top_logprobs"))
    # How long a tick waits for news, during which the worker's other versions wait too.
    tick_seconds = 0.005
    # Whether the server is llama.cpp's, which spells some options otherwise. A reply shows it.
    llama_cpp = False

    def __init__(self, server: Server) -> None:
        self.server = server
        self.arrived = threading.Event()
        # The options in `_unasked` that the server has refused; None until a call has shown it.
        self._refused: set[str] | None = None

    def open(self, generation: Generation) -> None:
        if generation.pieces:
            raise WorkerCrashed(f"the stream was interrupted, and {self.server.name} cannot resume")
        for url in generation.image_urls:
            _check_image(url, self.server.image_urls)
        generation.state = ServerCall(ReplyReader(generation.sampling, self.server.name))

    def advance(self, steps: Sequence[Step]) -> None:
        for generation, _ in steps:
            if generation.state.running is None:
                coroutine = self._run(generation, generation.state)
                generation.state.running = asyncio.run_coroutine_threadsafe(coroutine, _loop())
        self.wait()
        for generation, _ in steps:
            call: ServerCall = generation.state
            while not call.news.empty():
                news = call.news.get()
                if isinstance(news, ItemError):
                    generation.error = news
                else:
                    generation.pieces.append(news)
            usage = call.reader.usage
            generation.prompt_tokens = usage.prompt_tokens
            generation.generated_tokens = usage.completion_tokens or len(generation.pieces)
            if usage.prompt_tokens_details:
                generation.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0
            if usage.completion_tokens_details:
                generation.reasoning_tokens = usage.completion_tokens_details.reasoning_tokens or 0

    def wait(self) -> None:
        """Wait for news of any generation, for at most a tick."""
        self.arrived.wait(self.tick_seconds)
        self.arrived.clear()

    def close(self, generation: Generation) -> None:
        """Hang up, which tells the server to stop generating."""
        if generation.state.running:
            generation.state.running.cancel()

    def body(self, generation: Generation) -> dict[str, Any]:
        """Return the JSON of a generation's call."""
        prompt, sampling = generation.prompt, generation.sampling
        body: dict[str, Any] = {
            "model": self.server.model,
            input_name(prompt): prompt if isinstance(prompt, str) else [*map(_message, prompt)],
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        for name in _PASSED:
            if getattr(sampling, name) != getattr(_USUAL, name):
                body[name] = getattr(sampling, name)
        if sampling.tools:
            named = {"type": "function", "function": {"name": sampling.tool_choice}}
            body["tools"] = sampling.tools
            body["tool_choice"] = (
                sampling.tool_choice if sampling.tool_choice in TOOL_MODES else named
            )
            body["parallel_tool_calls"] = sampling.parallel_tool_calls
        return body | _for_llama_cpp(generation) if self.llama_cpp else body

    async def _run(self, generation: Generation, call: ServerCall) -> None:
        """Make the call, and queue its last piece or its error."""
        last: Piece | ItemError
        name = self.server.name
        try:
            last = await self.follow(generation, call)
        except ItemError as error:
            last = error.bare()
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            last = TimedOut(f"{name} gave no answer in {self.server.timeout_ms} ms (timeout_ms)")
        except msgspec.DecodeError as error:
            last = InvalidOutput(f"{name}'s reply cannot be read: {error}")
        except Exception as error:
            last = ModelError(f"the call to {name} failed: {type(error).__name__}")
        call.news.put(last)
        self.arrived.set()

    async def follow(self, generation: Generation, call: ServerCall) -> Piece:
        """Stream one generation, and return its last piece.

        A server that refuses an option which the item did not ask for, by its status or its first
        event, is not sent it again.
        """
        path, body = PATHS[input_name(generation.prompt)], self.body(generation)
        unasked, first = self._unasked(generation), self._refused is None
        refused = self._refused or set()
        while True:
            sent = {name: value for name, value in unasked.items() if name not in refused}
            try:
                last = await self._read(await self.post(path, sent | body), call)
            except (InvalidInput, ModelError) as error:
                more = {name for name in sent if name in error.message}
                if not more and first and isinstance(error, InvalidInput):
                    more = sent.keys() - {"top_p"}
                # An error may quote a caller, who must not be able to make the keys share a cache.
                more = more.difference(_PRIVATE) or (more if first else set())
                if not more or call.reader.began:
                    raise
                refused = refused | more
            else:
                self._refused = refused
                self.llama_cpp |= call.reader.from_llama_cpp
                return last

    def _unasked(self, generation: Generation) -> dict[str, Any]:
        """Return the options that keep the server's own defaults from applying."""
        if self.server.share_prefixes:
            return _TURNED_OFF
        salt = generation.owner or secrets.token_hex(32)
        return _TURNED_OFF | {"cache_salt": salt, "cache_prompt": False}

    async def _read(self, response: httpx.Response, call: ServerCall) -> Piece:
        try:
            async for data in events(response, self.server.max_reply_bytes):
                if piece := call.reader.read(data):
                    call.news.put(piece)
                    self.arrived.set()
        finally:
            await response.aclose()
        return call.reader.finish()

    async def post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        """Send a call, with retries, and return its response once that has begun."""
        server, client = self.server, self.server.client()
        request = client.build_request(
            "POST",
            server.base_url + path,
            content=msgspec.json.encode(body),
            headers={"content-type": "application/json", **server.headers[path]},
            timeout=server.timeout_ms / 1000,
        )
        for attempt in range(server.retries + 1):
            await asyncio.sleep(0.1 * (2**attempt - 1))
            try:
                response = await client.send(request, stream=True)
            except (httpx.ReadTimeout, httpx.WriteTimeout):
                raise
            except httpx.TransportError as error:
                failure = Down(f"{server.name} cannot be reached: {type(error).__name__}")
                continue
            if (status := response.status_code) == 200:
                return response
            reason = said(await anext(response.aiter_bytes(2**16), b""))
            await response.aclose()
            message = f"{server.name} answered {status}: {reason}"
            if status in (400, 422):
                raise InvalidInput(message, "prompt" if "prompt" in body else "messages")
            if status not in _PASSING_STATUSES:
                raise ModelError(message)
            failure = Down(message)
        raise failure


def _message(message: Message) -> Message:
    """Return a message as servers take it: with null for no text beside tool calls."""
    if "tool_calls" not in message:
        return message
    reasoning = message.get("reasoning_content")
    both_names = {"reasoning": reasoning} if reasoning else {}
    return message | {"content": message["content"] or None} | both_names


def _for_llama_cpp(generation: Generation) -> dict[str, Any]:
    """Return llama.cpp's spelling of the options that it would otherwise ignore."""
    sampling = generation.sampling
    fields: dict[str, Any] = {"repeat_penalty": sampling.repetition_penalty}
    if sampling.tool_choice not in TOOL_MODES:
        tools = [t for t in sampling.tools if t["function"]["name"] == sampling.tool_choice]
        fields |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    if sampling.json_schema is not None:
        named = {"name": "response", "schema": sampling.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
        if isinstance(generation.prompt, str):
            fields["json_schema"] = sampling.json_schema
    if sampling.reasoning_effort:
        effort = sampling.reasoning_effort
        kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        fields["chat_template_kwargs"] = kwargs
    return fields


def _check_image(url: str, allowed: Sequence[str]) -> None:
    """Refuse an image's URL that would make the server fetch from where its owner did not allow.

    That server may reach hosts and files that the caller cannot.
    """
    if _INLINE_IMAGE.match(url) or ("*" in allowed and url.startswith(("http://", "https://"))):
        return
    try:
        check_url(url, [prefix for prefix in allowed if prefix != "*"])
    except Forbidden:
        problem = (
            "an image must come as data:image/…;base64,… unless its URL is under one of the "
            "version's runtime_options.image_urls"
        )
        raise InvalidInput(problem, "messages") from None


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
