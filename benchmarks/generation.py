"""Tokens a second for 16 callers, against transformers' `generate` alone and in static batches.

Needs the transformers extra. All three run the same greedy requests, in the same order, in FP32.
batchline's figure includes HTTP, Redis and streaming; `generate` is called in this process.
"""

import asyncio
import json
import random
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import click
import httpx
import psutil

from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import number, table
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

CALLERS = 16
_PROMPT_WORDS = (4, 8, 16, 32)
_NEW_TOKENS = (4, 8, 16, 32, 64)
_WORDS = "the a sea road night old small walked saw found under over and with city child".split()  # noqa: SIM905


class Asked(NamedTuple):
    prompt: str
    tokens: int


def workload(count: int) -> list[Asked]:
    """Each length of prompt comes as often with each length of output, in a seeded order."""
    chance = random.Random(0)
    asked = [
        Asked(
            " ".join(chance.choices(_WORDS, k=_PROMPT_WORDS[at % len(_PROMPT_WORDS)])),
            _NEW_TOKENS[at % len(_NEW_TOKENS)],
        )
        for at in range(count)
    ]
    chance.shuffle(asked)
    return asked


class Library:
    def __init__(self, model: str) -> None:
        import torch
        import transformers

        self._transformers: Any = transformers
        self._model: Any = self._transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32
        )
        self._tokenizer = self._transformers.AutoTokenizer.from_pretrained(
            model, padding_side="left"
        )
        self._tokenizer.pad_token = self._tokenizer.eos_token

    def run(self, asked: Sequence[Asked], size: int) -> tuple[float, list[list[int]]]:
        """Tokens asked for a second, and the tokens. A batch runs until its longest is done."""
        started, made = time.monotonic(), []
        for at in range(0, len(asked), size):
            batch = asked[at : at + size]
            inputs = self._tokenizer([a.prompt for a in batch], padding=True, return_tensors="pt")
            rows = self._model.generate(
                **inputs,
                max_new_tokens=max(a.tokens for a in batch),
                do_sample=False,
                eos_token_id=None,
                pad_token_id=self._tokenizer.pad_token_id,
            )[:, inputs["input_ids"].shape[1] :]
            made += [row[: a.tokens].tolist() for row, a in zip(rows, batch, strict=True)]
        return sum(map(len, made)) / (time.monotonic() - started), made


class Served(NamedTuple):
    tokens: list[int]
    started: float
    ended: float


async def _stream(http: httpx.AsyncClient, asked: Asked) -> Served:
    parameters = {"max_new_tokens": asked.tokens, "ignore_eos": True}
    body = {"items": [{"inputs": {"prompt": asked.prompt}}], "parameters": parameters}
    started, tokens = time.monotonic(), []
    async with http.stream("POST", "/api/v1/models/model/stream", json=body) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: ") and "token_id" in (data := json.loads(line[6:])):
                tokens.append(data["token_id"])
    if len(tokens) != asked.tokens:
        raise BenchmarkFailed(
            f"got {len(tokens)} of {asked.tokens} tokens ({response.status_code})"
        )
    return Served(tokens, started, time.monotonic())


def _client(stack: Stack) -> httpx.AsyncClient:
    headers = {"Authorization": f"Bearer {stack.key}"}
    return httpx.AsyncClient(base_url=stack.url, headers=headers, timeout=600, trust_env=False)


async def serve(stack: Stack, asked: Sequence[Asked]) -> list[Served]:
    """Each caller sends the next request when its last has ended."""
    callers = asyncio.Semaphore(CALLERS)
    async with _client(stack) as http:

        async def call(each: Asked) -> Served:
            async with callers:
                return await _stream(http, each)

        return await asyncio.gather(*map(call, asked))


async def overtake(stack: Stack) -> float:
    """The time to a short request's end, over that to the end of the first of 15 longer ones."""
    async with _client(stack) as http:
        long = asyncio.gather(*(_stream(http, Asked("the sea", 32)) for _ in range(CALLERS - 1)))
        await _stream(http, Asked("the sea", 4))
        short = await _stream(http, Asked("the road", 4))
        return (short.ended - short.started) / (min(s.ended for s in await long) - short.started)


def _worker_bytes(stack: Stack) -> int:
    """Of the largest process, which holds the model."""
    return max(int(p.memory_info().rss) for p in psutil.Process(stack.up.pid).children(True))


@benchmark("generation")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--requests", type=click.IntRange(CALLERS), default=64)
@click.option("--alone", type=click.IntRange(1), default=6, help="Requests run one at a time.")
def command(model: str, requests: int, alone: int) -> Report:
    """Compare rolling batches with `generate`."""
    asked = workload(requests)
    with stacks.scratch() as folder, stacks.up(folder) as stack:
        stack.register("model", f"hf:{model}")
        asyncio.run(serve(stack, [Asked("the sea", 2)] * CALLERS))
        served = asyncio.run(serve(stack, asked))
        seconds = max(s.ended for s in served) - min(s.started for s in served)
        rolling = sum(a.tokens for a in asked) / seconds
        progress(f"batchline: {rolling:.0f} tokens/s")
        overtaking = asyncio.run(overtake(stack))
        before = _worker_bytes(stack)
        asyncio.run(serve(stack, [Asked("the sea", 1)] * 1000))
        growth = _worker_bytes(stack) / before
    library = Library(model)
    library.run([Asked("the sea", 2)] * CALLERS, CALLERS)
    single, expected = library.run(asked[:alone], 1)
    progress(f"one at a time: {single:.0f} tokens/s")
    if [s.tokens for s in served[:alone]] != expected:
        raise BenchmarkFailed("batchline's tokens differ from those of generate")
    static, _ = library.run(asked, CALLERS)
    rows = [
        ("batchline, streaming to 16 callers", number(rolling)),
        ("`generate`, static batches of 16", number(static)),
        (f"`generate`, one at a time (the first {alone} requests)", number(single)),
    ]
    return Report(
        [table((f"{model}, {requests} requests", "tokens/s"), rows)],
        [
            Target("batchline ÷ one at a time", rolling / single, "at least", 3),
            Target("batchline ÷ static batches", rolling / static, "at least", 1.3),
            Target("a late short request's time ÷ the long ones' rest", overtaking, "under", 1),
            Target("the worker's memory after ÷ before 1,000 requests", growth, "at most", 1.05),
        ],
    )


if __name__ == "__main__":
    command()
