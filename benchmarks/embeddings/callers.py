"""Sends texts to a server from many callers, and compares the answers with the library's."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from benchmarks import BenchmarkFailed
from benchmarks.markdown import number
from benchmarks.proof.callers import session, share
from benchmarks.report import progress
from benchmarks.wires import Array

CALLERS = 32
# Under this, a vector is not a quantized one but that of another text. PyTorch's INT8 goes to 0.89.
_LEAST_COSINE = 0.75


@dataclass(frozen=True)
class Endpoint:
    """`request` makes the JSON for some texts, and `answers` reads their vectors or scores."""

    url: str
    request: Callable[[Sequence[Any]], object]
    answers: Callable[[Any], list[Any]]
    key: str = "none"

    def ask(self, texts: Sequence[Any], per_request: int) -> Array:
        return asyncio.run(self._ask(texts, per_request))

    async def _ask(self, texts: Sequence[Any], per_request: int) -> Array:
        starts, answers = range(0, len(texts), per_request), {}
        async with session(self.key) as http:

            async def send(start: int) -> None:
                body = orjson.dumps(self.request(texts[start : start + per_request]))
                async with http.post(self.url, data=body) as sent:
                    reply = await sent.read()
                try:
                    answers[start] = self.answers(orjson.loads(reply))
                except (LookupError, ValueError) as error:
                    raise BenchmarkFailed(f"{self.url} answered {reply[:300]!r}") from error

            await share(starts, CALLERS, send)
        return np.concatenate([answers[start] for start in starts])


def rerank_endpoint(url: str, model: str, key: str = "none") -> Endpoint:
    """A route in Cohere's form. The pairs of one request must have one query."""

    def request(pairs: Sequence[tuple[str, str]]) -> object:
        asked = {"model": model, "query": pairs[0][0], "documents": [text for _, text in pairs]}
        return asked | {"return_documents": False}

    def scores(reply: Any) -> list[float]:
        in_order = sorted(reply["results"], key=lambda result: result["index"])
        return [result["relevance_score"] for result in in_order]

    return Endpoint(url, request, scores, key)


class Pass(NamedTuple):
    """One run over the texts. The last two compare its answers with the library's."""

    per_second: float
    largest_difference: float
    # Only for vectors.
    mean_cosine: float = math.nan


def interleaved(sides: Mapping[str, Callable[[], Pass]], rounds: int) -> dict[str, list[Pass]]:
    """Run each side once a round, in an order that is reversed each time."""
    passes: dict[str, list[Pass]] = {row: [] for row in sides}
    for turn in range(rounds):
        for row in list(sides)[:: -1 if turn % 2 else 1]:
            passes[row].append(one := sides[row]())
            progress(f"round {turn + 1}: {row}: {number(one.per_second)} texts/s")
    return passes


def timed(what: str, embed: Callable[[], Array], expected: Array) -> Pass:
    began = time.perf_counter()
    vectors = embed()
    seconds = time.perf_counter() - began
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
    cosines = (vectors * expected).sum(axis=1) / lengths
    if not cosines.min() >= _LEAST_COSINE:
        raise BenchmarkFailed(f"{what} gave a wrong vector, at a cosine of {cosines.min():.3f}")
    largest = float(np.abs(vectors - expected).max())
    return Pass(len(expected) / seconds, largest, float(cosines.mean()))
