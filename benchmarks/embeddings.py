"""Served MiniLM against sentence-transformers called directly on the whole list."""

import asyncio
import random
import statistics
import time
from importlib import import_module

import click
import numpy as np
import orjson

from batchline.core.data.tensors import Array
from benchmarks import BenchmarkFailed, stacks
from benchmarks.markdown import spread, table
from benchmarks.proof.callers import session, share
from benchmarks.report import Report, Target, benchmark, progress
from tests.support.stack import Stack

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, CALLERS = 512, 32
_WORDS = (
    "the a of and to in with after before river market engine doctor village window report "
    "opened carried explained measured quiet early northern careful unremarkable photosynthesis"
)
_DIRECT = "sentence-transformers, the whole list"
_SERVED = {
    f"batchline, {CALLERS} callers, a sentence a request": 1,
    f"batchline, {CALLERS} callers, {SENTENCES // CALLERS} sentences a request": SENTENCES
    // CALLERS,
}


def sentences() -> list[str]:
    """Mostly short, with a tail of paragraphs: 3 to 200 words, about 20 at the median."""
    seeded, words = random.Random(0), _WORDS.split()
    lengths = [min(200, max(3, round(seeded.lognormvariate(3, 0.8)))) for _ in range(SENTENCES)]
    return [" ".join(seeded.choices(words, k=length)) + "." for length in lengths]


async def embed(stack: Stack, texts: list[str], per_request: int) -> Array:
    vectors = np.zeros((len(texts), 384), np.float32)
    async with session(stack.key) as http:

        async def send(start: int) -> None:
            items = [{"inputs": {"text": text}} for text in texts[start : start + per_request]]
            url = f"{stack.url}/api/v1/models/minilm/predict"
            async with http.post(url, data=orjson.dumps({"items": items})) as response:
                reply = orjson.loads(await response.read())
            if reply.get("errors") != 0:
                raise BenchmarkFailed(f"a request failed: {str(reply)[:300]}")
            for index, result in enumerate(reply["results"], start):
                vectors[index] = result["outputs"]["embedding"]

        await share(range(0, len(texts), per_request), CALLERS, send)
    return vectors


@benchmark("embeddings")
@click.option("--rounds", type=click.IntRange(1), default=5)
def command(rounds: int) -> Report:
    """Embed 512 sentences of mixed length on the CPU, served and directly."""
    try:
        library = import_module("sentence_transformers").SentenceTransformer(
            REPOSITORY, device="cpu"
        )
    except ModuleNotFoundError as error:
        raise BenchmarkFailed(f"needs {error.name}; run it with .venv-heavy/bin/python") from error
    texts = sentences()
    rates: dict[str, list[float]] = {row: [] for row in (_DIRECT, *_SERVED)}
    with stacks.scratch() as folder, stacks.up(folder, CUDA_VISIBLE_DEVICES="") as stack:
        stack.register("minilm", f"hf:{REPOSITORY}")
        expected = library.encode(texts)
        asyncio.run(embed(stack, texts, 1))
        for turn in range(rounds):
            for row in list(rates)[:: -1 if turn % 2 else 1]:
                began = time.perf_counter()
                if row == _DIRECT:
                    vectors = library.encode(texts)
                else:
                    vectors = asyncio.run(embed(stack, texts, _SERVED[row]))
                rates[row].append(len(texts) / (time.perf_counter() - began))
                if not np.allclose(vectors, expected, atol=1e-5):
                    raise BenchmarkFailed(f"{row} gave other vectors than the library")
                progress(f"round {turn + 1}: {row}: {rates[row][-1]:.0f} sentences/s")
    direct = statistics.median(rates[_DIRECT])
    return Report(
        [table(("", "sentences/s"), [(row, spread(each)) for row, each in rates.items()])],
        [
            Target(f"{row} ÷ direct", statistics.median(rates[row]) / direct, "at least", 0.85)
            for row in _SERVED
        ],
    )


if __name__ == "__main__":
    command()
