"""Generates text on a version's own llama.cpp server, each item in a slot that is chosen here."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec
from msgspec.structs import replace

from batchline.core.config.version_config import DAY_MS
from batchline.core.data.chat import Message
from batchline.core.data.generation import Piece, generating_signature
from batchline.core.errors import InvalidInput, InvalidOutput, ItemError, ModelError, WorkerCrashed
from workers.generation.generator import Generation, Sampling, Step, input_name
from workers.runtimes.gguf.answers import CALL_OR_ANSWER, Answer
from workers.runtimes.gguf.control_tokens import ControlTokens
from workers.runtimes.gguf.header import Header
from workers.runtimes.gguf.server import LlamaServer
from workers.runtimes.gguf.slots import ServerSlots
from workers.runtimes.remote.calls import Down
from workers.runtimes.remote.openai import PATHS, OpenAIGenerator, Server, ServerCall
from workers.runtimes.remote.openai_stream import ReplyReader, events

_NAME = "llama.cpp"
_MAX_REPLY_BYTES = 2**30
# The seed above these means a random one.
_SEEDS = 2**32 - 1


@dataclass(kw_only=True)
class _SlotCall(ServerCall):
    """A call, with what it may answer and the pieces that an earlier attempt has streamed."""

    answer: Answer
    earlier: Sequence[Piece]


class LlamaGenerator(OpenAIGenerator):
    """A generator whose model is in llama.cpp's server, on this machine.

    Its cache is counted in slots: a generation takes one, or all if it must run alone.
    """

    llama_cpp = True

    def __init__(self, llama: LlamaServer, header: Header, slots: int, device: str) -> None:
        headers: dict[str, dict[str, str]] = {path: {} for path in PATHS.values()}
        # `LlamaServer.watch` finds a server that hangs, so no call needs a time limit.
        super().__init__(
            Server("/v1", _NAME, lambda: llama.client, headers, DAY_MS, 0, _MAX_REPLY_BYTES, _NAME)
        )
        self.signature = generating_signature(bool(header.template), ("logprobs", "top_logprobs"))
        # The server computes meanwhile, and on a CPU each tick takes a core from it. So only an
        # item's first and last pieces end a tick early.
        self.tick_seconds = 0.1 if device == "cpu" else 0.02
        self.max_cache_tokens = slots
        self.slots = ServerSlots(slots)
        self._llama = llama
        self._vocabulary_size = header.vocabulary_size
        self._control = ControlTokens(header.control_tokens)
        self._knows_tools = llama.properties()["chat_template_caps"]["supports_tool_calls"]

    def open(self, generation: Generation) -> None:
        sampling, earlier = generation.sampling, [*generation.pieces]
        if generation.image_urls:
            raise InvalidInput("this model takes no images", "messages")
        if (token := max(sampling.logit_bias, default=0)) >= self._vocabulary_size:
            problem = f"the model has no token {token}: its ids end at {self._vocabulary_size - 1}"
            raise InvalidInput(problem, "parameters.logit_bias")
        answer = Answer(sampling)
        if answer.tools and not self._knows_tools:
            raise InvalidInput("llama.cpp finds no tools in this chat template", "parameters.tools")
        plain = not (answer.tools or answer.schema or any(piece.reasoning for piece in earlier))
        if earlier and not plain and not generation.ended:
            raise WorkerCrashed("the stream was interrupted, and llama.cpp resumes only plain text")
        # `answer` makes the checks that a reader would.
        reader = ReplyReader(Sampling(1, parallel_tool_calls=sampling.parallel_tool_calls), _NAME)
        generation.state = _SlotCall(reader, answer=answer, earlier=earlier)
        generation.cache_tokens = self.max_cache_tokens if generation.alone else 1

    def advance(self, steps: Sequence[Step]) -> None:
        super().advance(steps)
        for generation, _ in steps:
            call: _SlotCall = generation.state
            if isinstance(generation.error, ModelError):
                self._llama.await_death()
            if call.earlier and call.reader.usage.prompt_tokens:
                generation.prompt_tokens = max(generation.prompt_tokens - len(call.earlier), 1)
                generation.cached_tokens = min(generation.cached_tokens, generation.prompt_tokens)
                generation.generated_tokens += len(call.earlier)

    def body(self, generation: Generation) -> dict[str, Any]:
        sampling, answer = generation.sampling, generation.state.answer
        prompt = generation.prompt
        if not isinstance(prompt, str):
            prompt = self._control.messages(prompt)
            if answer.schema and answer.tools and not answer.forced:
                prompt = _with_instruction(prompt, CALL_OR_ANSWER)
        sent = replace(
            sampling,
            max_new_tokens=max(sampling.max_new_tokens - len(generation.state.earlier), 1),
            seed=None if sampling.seed is None else sampling.seed % _SEEDS,
            stop=() if answer.forced else sampling.stop,
            # A grammar that has reached its end allows no other token.
            ignore_eos=sampling.ignore_eos and not (answer.schema or answer.tools),
            tools=self._control.tools(answer.tools),
            tool_choice="none" if answer.schema else "auto",
            json_schema=answer.schema,
            response_format=None,
        )
        # With progress, the reply begins as soon as the slot has taken the prompt.
        return super().body(Generation(prompt, sent)) | {"return_progress": True}

    async def follow(self, generation: Generation, call: ServerCall) -> Piece:
        assert isinstance(call, _SlotCall)
        path, body = PATHS[input_name(generation.prompt)], self.body(generation)
        owner, text = generation.owner, _text_of(body)
        slot = await self.slots.take(owner, text)
        try:
            if call.earlier:
                path, body = PATHS["prompt"], await self._continued(body, call.earlier)
            body |= {"id_slot": slot.number, "cache_prompt": bool(owner) and slot.owner == owner}
            # If the server refuses this prompt, the slot still holds the last one.
            slot.owner = slot.text = ""
            response = await self._begin(path, body)
            slot.owner, slot.text = owner, text
            return await self._relay(response, call)
        finally:
            self.slots.give_back(slot)

    async def _continued(self, body: dict[str, Any], earlier: Sequence[Piece]) -> dict[str, Any]:
        """Return the call that continues a text from the pieces that its caller has."""
        if "messages" in body:
            rendered = await self._llama.client.post("/apply-template", json=body)
            body["prompt"] = rendered.raise_for_status().json()["prompt"]
            del body["messages"]
        return body | {"prompt": body["prompt"] + "".join([piece.text for piece in earlier])}

    async def _begin(self, path: str, body: dict[str, Any]) -> httpx.Response:
        """Send a call, and wait until it is in its slot, even if it is cancelled meanwhile.

        It could otherwise reach the slot after the next call, which may be another key's.
        """
        posting = asyncio.ensure_future(self.post(path, body))
        try:
            return await asyncio.shield(posting)
        except asyncio.CancelledError:
            with suppress(ItemError):
                await (await posting).aclose()
            raise
        except Down:
            raise
        except ModelError as error:
            # That is how it reports messages that the template refuses, and it may quote them.
            raise InvalidInput(
                error.message, "prompt" if "prompt" in body else "messages"
            ) from None

    async def _relay(self, response: httpx.Response, call: _SlotCall) -> Piece:
        first = True
        try:
            async for data in events(response, _MAX_REPLY_BYTES):
                try:
                    piece = call.reader.read(data)
                except ModelError as error:
                    raise _without_text(error) from None
                if piece and _says_something(piece := call.answer.read(piece)):
                    call.news.put(piece)
                    if first:
                        first = False
                        self.arrived.set()
        finally:
            await response.aclose()
        return call.answer.read(call.reader.finish())


def _says_something(piece: Piece) -> bool:
    return bool(piece.text or piece.reasoning or piece.calls)


def _without_text(error: ModelError) -> ItemError:
    """Return an error in a stream without the generated text that it quotes, since it is logged."""
    if any(words in error.message for words in ("Failed to parse", "Invalid diff")):
        return InvalidOutput("the model's text is not in the form that llama.cpp expected")
    return ModelError(":".join(error.message.split(":")[:2])[:200])


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    first, *rest = messages
    return [first | {"content": f"{instruction}\n\n{first['content']}"}, *rest]


def _text_of(body: dict[str, Any]) -> str:
    """Return a text that starts like another's about as far as their prompts do."""
    if "prompt" in body:
        return str(body["prompt"])
    tools = msgspec.json.encode(body["tools"]).decode() if "tools" in body else ""
    return tools + "\n".join([message["content"] or "" for message in body["messages"]])
