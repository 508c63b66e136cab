"""Tokens a second from a Q8 GGUF model through batchline, against `llama-server` called directly.

Both have the same program, file and flags, and stream the same chats to the same client.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import click
import httpx
import msgspec
import psutil

from batchline.core.config.runtime_options import GgufOptions
from benchmarks import BenchmarkFailed, stacks
from benchmarks.gguf_model import convert
from benchmarks.markdown import number, table
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.processes import free_port
from tests.support.stack import Stack
from workers.runtimes.gguf.header import read_header
from workers.runtimes.gguf.runtime import server_flags

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = GgufOptions(slots=16, context_tokens=1024)
# How many requests each number of callers makes in a round.
_REQUESTS = {1: 8, 16: 24}
_TOKENS = (24, 32, 40, 48)
_SUBJECTS = "sea road night city child forest winter bridge".split()  # noqa: SIM905


class Endpoint(NamedTuple):
    url: str
    key: str


async def _chat(http: httpx.AsyncClient, at: int, series: str) -> str:
    tokens, subject = _TOKENS[at % len(_TOKENS)], _SUBJECTS[at % len(_SUBJECTS)]
    body = {
        "model": "chat",
        "messages": [
            {"role": "user", "content": f"{series}{at}. Write a story about a {subject}."}
        ],
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = [line async for line in response.aiter_lines() if line.startswith("data: {")]
    chunks = [json.loads(line[6:]) for line in lines]
    if not chunks or chunks[-1].get("usage", {}).get("completion_tokens") != tokens:
        raise BenchmarkFailed(f"a reply lacks some of its tokens ({response.status_code})")
    return "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"])


async def run(
    endpoint: Endpoint, callers: int, count: int, series: str = ""
) -> tuple[float, Sequence[str]]:
    """Return the tokens a second and the texts. A caller sends its next when its last has ended."""
    turns, headers = asyncio.Semaphore(callers), {"Authorization": f"Bearer {endpoint.key}"}
    # llama-server closes a connection after a stream, without saying that it will.
    headers["Connection"] = "close"
    http = httpx.AsyncClient(base_url=endpoint.url, headers=headers, timeout=600, trust_env=False)

    async def call(at: int) -> str:
        async with turns:
            return await _chat(http, at, series)

    async with http:
        started = time.monotonic()
        texts = await asyncio.gather(*map(call, range(count)))
        seconds = time.monotonic() - started
    return sum(_TOKENS[at % len(_TOKENS)] for at in range(count)) / seconds, texts


@contextmanager
def _direct(stack: Stack) -> Iterator[Endpoint]:
    """Start another of the server that the stack's worker runs, on the same stored file."""
    children = psutil.Process(stack.up.pid).children(recursive=True)
    (running,) = [child.cmdline() for child in children if child.name() == "llama-server"]
    program, file = running[0], Path(running[running.index("--model") + 1])
    port, flags = free_port(), server_flags(file, read_header(file), OPTIONS, "cpu")
    command, url = [program, *flags, "--port", port], f"http://127.0.0.1:{port}"
    with stacks.peer(command, stack.folder / "direct.log", {"LLAMA_API_KEY": "k"}, f"{url}/health"):
        yield Endpoint(url, "k")


def _compare(served: Endpoint, direct: Endpoint, callers: int, rounds: int) -> list[list[float]]:
    """Return each one's tokens a second in each round. They take turns to go first."""
    rates: dict[Endpoint, list[float]] = {served: [], direct: []}
    for at in range(rounds):
        for endpoint in (direct, served) if at % 2 else (served, direct):
            # The other's threads spin for a while after their last work.
            time.sleep(0.3)
            # No prompt comes twice, so only the template's start can be cached.
            rate, _ = asyncio.run(run(endpoint, callers, _REQUESTS[callers], f"{at}.{callers}."))
            rates[endpoint].append(rate)
        progress(f"{callers}: {rates[served][-1]:.0f} against {rates[direct][-1]:.0f} tokens/s")
    return [*rates.values()]


@benchmark("gguf")
@click.option("--rounds", type=click.IntRange(1), default=3)
def command(rounds: int) -> Report:
    """Compare a GGUF version with llama.cpp's server alone."""
    rows, targets = [], []
    with stacks.scratch() as folder, stacks.up(folder) as stack:
        file = convert(MODEL, folder / "model.gguf")
        stack.register("chat", file, {"runtime_options": msgspec.to_builtins(OPTIONS)})
        with _direct(stack) as direct:
            served = Endpoint(stack.url, stack.key)
            if asyncio.run(run(served, 1, 1))[1] != asyncio.run(run(direct, 1, 1))[1]:
                raise BenchmarkFailed("batchline's text differs from llama-server's")
            for callers in _REQUESTS:
                ours, theirs = _compare(served, direct, callers, rounds)
                ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
                rows.append((str(callers), *(number(statistics.median(r)) for r in (ours, theirs))))
                what = f"batchline ÷ `llama-server`, {callers} caller{'s' * (callers > 1)}"
                targets.append(Target(what, ratio, "at least", 0.9))
    head = ("callers", "batchline, tokens/s", "`llama-server`, tokens/s")
    return Report([table(head, rows)], targets)


if __name__ == "__main__":
    command()
