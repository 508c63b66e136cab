"""Sends texts to a server from many callers, and compares the vectors with the library's."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from benchmarks import BenchmarkFailed
from benchmarks.proof.callers import session, share
from benchmarks.wires import Array

CALLERS = 32
# Under this, a vector is not a quantized one but that of another text. PyTorch's INT8 goes to 0.89.
_LEAST_COSINE = 0.75


@dataclass(frozen=True)
class Endpoint:
    """`request` makes the JSON for some texts, and `vectors` reads the reply's."""

    url: str
    request: Callable[[Sequence[str]], object]
    vectors: Callable[[Any], list[list[float]]]
    key: str = "none"

    def embed(self, texts: Sequence[str], per_request: int) -> Array:
        return asyncio.run(self._embed(texts, per_request))

    async def _embed(self, texts: Sequence[str], per_request: int) -> Array:
        vectors = np.zeros((len(texts), 384), np.float32)
        async with session(self.key) as http:

            async def send(start: int) -> None:
                part = slice(start, start + per_request)
                async with http.post(
                    self.url, data=orjson.dumps(self.request(texts[part]))
                ) as sent:
                    reply = await sent.read()
                try:
                    vectors[part] = self.vectors(orjson.loads(reply))
                except (LookupError, ValueError) as error:
                    raise BenchmarkFailed(f"{self.url} answered {reply[:300]!r}") from error

            await share(range(0, len(texts), per_request), CALLERS, send)
        return vectors


class Pass(NamedTuple):
    """One run over the texts. The last two compare its vectors with the library's."""

    per_second: float
    mean_cosine: float
    largest_difference: float


def timed(what: str, embed: Callable[[], Array], expected: Array) -> Pass:
    began = time.perf_counter()
    vectors = embed()
    seconds = time.perf_counter() - began
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = (vectors * expected).sum(axis=1) / lengths
    if not cosines.min() >= _LEAST_COSINE:
        raise BenchmarkFailed(f"{what} gave a wrong vector, at a cosine of {cosines.min():.3f}")
    largest = float(np.abs(vectors - expected).max())
    return Pass(len(expected) / seconds, float(cosines.mean()), largest)
